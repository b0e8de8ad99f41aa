"""Ten flags from the free text of the chief complaint."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardmesh.streams.mimic.definitions import Definitions
from wardmesh.streams.mimic.stays import Columns
from wardmesh.streams.mimic.tables import by_value


class Wording(NamedTuple):
    """Regular expressions over lower-case text."""

    xie2022: str
    corrected: str


COMPLAINTS = {
    "chiefcom_chest_pain": Wording("chest pain", r"chest (?:pain|pressure|tightness|discomfort)|\bcp\b"),
    "chiefcom_abdominal_pain": Wording(
        "abdominal pain|abd pain", r"(?:abd\.?|abdo|abdomen|abdominal|epigastric|\b[lr][ul]q) pain"
    ),
    "chiefcom_headache": Wording("headache|lightheaded", r"headache|migraine|\bh/?a\b"),
    "chiefcom_shortness_of_breath": Wording("breath", r"breath|dyspn|\b(?:sob|doe)\b|resp\w* distress"),
    "chiefcom_back_pain": Wording("back pain", r"back pain|\blbp\b"),
    "chiefcom_cough": Wording("cough", "cough"),
    "chiefcom_nausea_vomiting": Wording("nausea|vomit", r"nausea|vomit|emesis|\bn[/&]?v(?:/?d)?\b"),
    "chiefcom_fever_chills": Wording("fever|chill", r"fever|\bchill|\bfebrile"),
    "chiefcom_syncope": Wording("syncope", r"syncop|\bfaint"),
    "chiefcom_dizziness": Wording("dizz", r"dizz|light[ -]?headed|vertigo"),
}
_DENIED = r"\b(?:no|denies|without) (?:shortness of )?[^ ,;]+(?: pain)?"
_NEARLY_FAINTED = r"\b(?:pre|near)[ -]?syncop"


def complaints(text: "pd.Series[str]", definitions: Definitions) -> Columns:
    def match(distinct: "pd.Series[str]") -> NDArray[np.int16]:
        words = distinct.str.lower()
        if definitions.corrected:
            words = words.str.replace(r"\s+", " ", regex=True).str.replace(_DENIED, "", regex=True)
            words = words.str.replace(_NEARLY_FAINTED, "dizz", regex=True)
        bits = np.zeros(len(words), np.int16)
        for bit, wording in enumerate(COMPLAINTS.values()):
            pattern = wording.corrected if definitions.corrected else wording.xie2022
            bits[words.str.contains(pattern).to_numpy()] |= 1 << bit
        return bits

    found = by_value(text, match, 0)
    return {name: (found >> bit & 1).astype(np.int8) for bit, name in enumerate(COMPLAINTS)}
