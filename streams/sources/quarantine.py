"""Refused HL7 messages and FHIR resources, in their own format, to be mended and sent again."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from wardmesh.streams import durable
from wardmesh.streams.ehr.batches import Refused
from wardmesh.streams.ehr.formats import REFUSED_ENDS
from wardmesh.streams.ehr.hl7.message import PADDING
from wardmesh.streams.ehr.hl7.mllp import framed
from wardmesh.streams.mapping.events import Standard
from wardmesh.streams.sources import moves
from wardmesh.streams.sources.inbox import REASON_END

MOST_BYTES = 256 << 20
"""Of one source on one day. A sender that repeats a refused message for ever must not fill the disk."""


def quarantine_messages(folder: Path, source: str, standard: Standard, refused: Sequence[Refused]) -> None:
    """Add them to the day's file for their source, and a line for each to the reasons beside it."""
    if not refused:
        return
    moves.make_folder(folder / "quarantine")
    path = (
        folder
        / "quarantine"
        / f"{moves.plain_name(source)}.{time.strftime('%Y-%m-%d')}{REFUSED_ENDS[standard]}"
    )
    with moves.locked(path, "ab") as file:
        if file.tell() > MOST_BYTES:
            return
        for each in refused:
            content = each.content.strip(PADDING)
            file.write(
                framed(content + b"\r") + b"\n"
                if standard == "hl7"
                else b" ".join(content.splitlines()) + b"\n"
            )
        file.flush()
        os.fsync(file.fileno())
    durable.sync_if_possible(path.parent)
    lines = (
        f"{time.strftime('%H:%M:%S')} {f'number {e.place}: ' * bool(e.place)}{e.reason}\n" for e in refused
    )
    moves.append(path.with_name(path.name + REASON_END), "".join(lines))
