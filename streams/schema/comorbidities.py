"""Charlson's 17 conditions and Elixhauser's 31, as the ICD prefixes of Quan et al. (2005, Med Care 43:1130).

The names follow Xie et al.'s MIMIC benchmark. Their numbering is not by severity throughout: eci_HTN1 is
complicated hypertension and eci_HTN2 uncomplicated.
"""

import re
from typing import Literal, NamedTuple

Index = Literal["charlson", "elixhauser"]

_MOST_IN_A_RANGE = 1_000


class Condition(NamedTuple):
    """Each list has prefixes, and ranges of them as `expand` reads those."""

    title: str
    icd9: str
    icd10: str

    def prefixes(self, version: int) -> frozenset[str]:
        return prefixes_in(self.icd9 if version == 9 else self.icd10)


CONDITIONS = {
    "cci_MI": Condition("Myocardial infarction", "410 412", "I21 I22 I252"),
    "cci_CHF": Condition(
        "Congestive heart failure",
        "39891 40201 40211 40291 40401 40403 40411 40413 40491 40493 4254-4259 428",
        "I099 I110 I130 I132 I255 I420 I425-I429 I43 I50 P290",
    ),
    "cci_PVD": Condition(
        "Peripheral vascular disease",
        "0930 4373 440 441 4431-4439 4471 5571 5579 V434",
        "I70 I71 I731 I738 I739 I771 I790 I792 K551 K558 K559 Z958 Z959",
    ),
    "cci_Stroke": Condition("Cerebrovascular disease", "36234 430-438", "G45 G46 H340 I60-I69"),
    "cci_Dementia": Condition("Dementia", "290 2941 3312", "F00-F03 F051 G30 G311"),
    "cci_Pulmonary": Condition(
        "Chronic pulmonary disease",
        "4168 4169 490-505 5064 5081 5088",
        "I278 I279 J40-J47 J60-J67 J684 J701 J703",
    ),
    "cci_Rheumatic": Condition(
        "Rheumatic disease", "4465 7100-7104 7140-7142 7148 725", "M05 M06 M315 M32-M34 M351 M353 M360"
    ),
    "cci_PUD": Condition("Peptic ulcer disease", "531-534", "K25-K28"),
    "cci_Liver1": Condition(
        "Mild liver disease",
        "07022 07023 07032 07033 07044 07054 0706 0709 570 571 5733 5734 5738 5739 V427",
        "B18 K700-K703 K709 K713-K715 K717 K73 K74 K760 K762-K764 K768 K769 Z944",
    ),
    "cci_DM1": Condition(
        "Diabetes without complications",
        "2500-2503 2508 2509",
        "E100 E101 E106 E108-E111 E116 E118-E121 E126 E128-E131 E136 E138-E141 E146 E148 E149",
    ),
    "cci_DM2": Condition(
        "Diabetes with complications",
        "2504-2507",
        "E102-E105 E107 E112-E115 E117 E122-E125 E127 E132-E135 E137 E142-E145 E147",
    ),
    "cci_Paralysis": Condition(
        "Hemiplegia or paraplegia",
        "3341 342 343 3440-3446 3449",
        "G041 G114 G801 G802 G81 G82 G830-G834 G839",
    ),
    "cci_Renal": Condition(
        "Renal disease",
        "40301 40311 40391 40402 40403 40412 40413 40492 40493 582 5830-5837 585 586 5880 V420 V451 V56",
        "I120 I131 N032-N037 N052-N057 N18 N19 N250 Z490-Z492 Z940 Z992",
    ),
    "cci_Cancer1": Condition(
        "Malignancy",
        "140-172 174-195 200-208 2386",
        "C00-C26 C30-C34 C37-C41 C43 C45-C58 C60-C76 C81-C85 C88 C90-C97",
    ),
    "cci_Liver2": Condition(
        "Moderate or severe liver disease",
        "4560-4562 5722-5728",
        "I850 I859 I864 I982 K704 K711 K721 K729 K765-K767",
    ),
    "cci_Cancer2": Condition("Metastatic solid tumour", "196-199", "C77-C80"),
    "cci_HIV": Condition("AIDS or HIV", "042-044", "B20-B22 B24"),
    "eci_Arrhythmia": Condition(
        "Cardiac arrhythmia",
        "4260 42610 42612 42613 4267 4269 4270-4274 4276-4279 7850 99601 99604 V450 V533",
        "I441-I443 I456 I459 I47-I49 R000 R001 R008 T821 Z450 Z950",
    ),
    "eci_Valvular": Condition(
        "Valvular disease",
        "0932 394-397 424 7463-7466 V422 V433",
        "A520 I05-I08 I091 I098 I34-I39 Q230-Q233 Z952-Z954",
    ),
    "eci_PHTN": Condition(
        "Pulmonary circulation disorder", "4150 4151 416 4170 4178 4179", "I26 I27 I280 I288 I289"
    ),
    "eci_HTN1": Condition("Complicated hypertension", "402-405", "I11-I13 I15"),
    "eci_HTN2": Condition("Uncomplicated hypertension", "401", "I10"),
    "eci_NeuroOther": Condition(
        "Other neurological disorder",
        "3319-3321 3334 3335 33392 334 335 3362 340 341 345 3481 3483 7803 7843",
        "G10-G13 G20-G22 G254 G255 G312 G318 G319 G32 G35-G37 G40 G41 G931 G934 R470 R56",
    ),
    "eci_Hypothyroid": Condition("Hypothyroidism", "2409 243 244 2461 2468", "E00-E03 E890"),
    "eci_Lymphoma": Condition("Lymphoma", "200-202 2030 2386", "C81-C85 C88 C900 C902 C96"),
    "eci_Coagulopathy": Condition("Coagulopathy", "286 2871 2873-2875", "D65-D68 D691 D693-D696"),
    "eci_Obesity": Condition("Obesity", "2780", "E66"),
    "eci_WeightLoss": Condition("Weight loss", "260-263 7832 7994", "E40-E46 R634 R64"),
    "eci_FluidsLytes": Condition("Fluid or electrolyte disorder", "2536 276", "E222 E86 E87"),
    "eci_BloodLoss": Condition("Blood loss anaemia", "2800", "D500"),
    "eci_Anemia": Condition("Deficiency anaemia", "2801-2809 281", "D508 D509 D51-D53"),
    "eci_Alcohol": Condition(
        "Alcohol abuse",
        "2652 2911-2913 2915-2919 3030 3039 3050 3575 4255 5353 5710-5713 980 V113",
        "E52 F10 G621 I426 K292 K700 K703 K709 T51 Z502 Z714 Z721",
    ),
    "eci_Drugs": Condition("Drug abuse", "292 304 3052-3059 V6542", "F11-F16 F18 F19 Z715 Z722"),
    "eci_Psychoses": Condition(
        "Psychosis", "2938 295 29604 29614 29644 29654 297 298", "F20 F22-F25 F28 F29 F302 F312 F315"
    ),
    "eci_Depression": Condition(
        "Depression", "2962 2963 2965 3004 309 311", "F204 F313-F315 F32 F33 F341 F412 F432"
    ),
    # The rest of Elixhauser's, which overlap with Charlson's.
    "eci_DM1": Condition(
        "Uncomplicated diabetes", "2500-2503", "E100 E101 E109-E111 E119-E121 E129-E131 E139-E141 E149"
    ),
    "eci_DM2": Condition(
        "Complicated diabetes", "2504-2509", "E102-E108 E112-E118 E122-E128 E132-E138 E142-E148"
    ),
    "eci_Renal": Condition(
        "Renal failure",
        "40301 40311 40391 40402 40403 40412 40413 40492 40493 585 586 5880 V420 V451 V56",
        "I120 I131 N18 N19 N250 Z490-Z492 Z940 Z992",
    ),
    "eci_Liver": Condition(
        "Liver disease",
        "07022 07023 07032 07033 07044 07054 0706 0709 4560-4562 570 571 5722-5728 5733 5734 5738 5739 V427",
        "B18 I85 I864 I982 K70 K711 K713-K715 K717 K72-K74 K760 K762-K769 Z944",
    ),
    "eci_PUD": Condition(
        "Peptic ulcer without bleeding",
        "5317 5319 5327 5329 5337 5339 5347 5349",
        "K257 K259 K267 K269 K277 K279 K287 K289",
    ),
    "eci_Tumor1": Condition(
        "Solid tumour without metastasis",
        "140-172 174-195",
        "C00-C26 C30-C34 C37-C41 C43 C45-C58 C60-C76 C97",
    ),
    "eci_Rheumatic": Condition(
        "Rheumatoid arthritis or collagen disease",
        "446 7010 7100-7104 7108 7109 7112 714 7193 720 725 7285 72889 72930",
        "L940 L941 L943 M05 M06 M08 M120 M123 M30 M310-M313 M32-M35 M45 M461 M468 M469",
    ),
}
_IN_BOTH = {
    "eci_CHF": "cci_CHF",
    "eci_PVD": "cci_PVD",
    "eci_Paralysis": "cci_Paralysis",
    "eci_Pulmonary": "cci_Pulmonary",
    "eci_HIV": "cci_HIV",
    "eci_Tumor2": "cci_Cancer2",
}
CONDITIONS |= {name: CONDITIONS[same] for name, same in _IN_BOTH.items()}
INDICES = {
    index: [name for name in CONDITIONS if name.startswith(start)]
    for index, start in (("charlson", "cci_"), ("elixhauser", "eci_"))
}


def prefixes_in(listing: str) -> frozenset[str]:
    return frozenset(prefix for entry in listing.split() for prefix in expand(entry) or [entry])


def expand(entry: str) -> list[str]:
    """The prefixes from one end of a range such as I60-I69 to the other. Empty if it is no range."""
    ends = re.fullmatch(r"([A-Z]*)(\d+)-([A-Z]*)(\d+)\*?", entry.upper().replace(".", ""))
    # With ends of two lengths it is a code with a hyphen, such as LOINC's 2160-0.
    if not ends or (len(ends[2]) != len(ends[4]) and not (ends[1] and ends[3])):
        return []
    numbers = range(int(ends[2]), int(ends[4]) + 1)
    if ends[1] != ends[3] or len(ends[2]) != len(ends[4]) or not 0 < len(numbers[:5000]) <= _MOST_IN_A_RANGE:
        raise ValueError(
            f"{entry!r}: a range rises through at most {_MOST_IN_A_RANGE:,} codes of one letter and length, "
            "as I60-I69 does; split it"
        )
    return [f"{ends[1]}{number:0{len(ends[2])}}" for number in numbers]
