"""What a message is answered with, by the rules of HL7's chapter 2.

With MSH-15 and MSH-16 empty there is one answer: AA, AE or AR. Otherwise MSH-15 says when to send the accept
acknowledgement (CA, CE or CR), and MSH-16 when to send the application's.
"""

import secrets
import time

from wardmesh.streams.ehr.hl7.message import Code, Fault, Message

_REJECTED = (Code.TYPE, Code.EVENT, Code.PROCESSING, Code.VERSION)
_UNKNOWN_SENDER = b"MSH|^~\\&|||||||||P|2.5.1"


def acknowledgements(message: Message | None, fault: Fault | None, *, original: bool = False) -> list[bytes]:
    """None, one or two. With `original` there is always one, whatever the message asks for."""
    message = message or Message(_UNKNOWN_SENDER, "ascii")
    accept, application = (message.header.get(field).upper() for field in (15, 16))
    letter = "A" if fault is None else "R" if fault.code in _REJECTED else "E"
    if original or not {accept, application} & {"AL", "NE", "ER", "SU"}:
        is_answer = message.header.get(9) == "ACK" and not original
        return [] if is_answer else [_acknowledgement(message, f"A{letter}", fault, enhanced=False)]
    wanted = ("AL", "ER" if fault else "SU")
    codes = [f"C{letter}"] * (accept in wanted)
    if application in wanted and not (fault and codes):  # What was not accepted reaches no application.
        codes.append(f"A{letter}")
    return [_acknowledgement(message, code, fault, enhanced=True) for code in codes]


def _acknowledgement(message: Message, code: str, fault: Fault | None, *, enhanced: bool) -> bytes:
    header, join = message.header, message.component.join
    raw, version = header.raw, header.get(12)
    kind = ["ACK", _plain(header.get(9, 2), message), *["ACK"] * (version > "2.3")]
    ours = [raw(5) or "wardmesh", raw(6), raw(3), raw(4), time.strftime("%Y%m%d%H%M%S%z"), "", join(kind)]
    ours += [secrets.token_hex(10), raw(11) or "P", raw(12) or "2.5.1", "", "", *["NE" * enhanced] * 2, ""]
    segments = [["MSH", message.delimiters, *ours, raw(18)], ["MSA", code, raw(10)]]
    if fault:
        number, meaning = fault.code.value
        reason, place = _plain(str(fault), message), [fault.segment, "1", str(fault.field or "")]
        segments[1].append(reason[:80])
        if "2" <= version < "2.5":
            subcomponents = message.delimiters[3:4] or " "
            segments.append(["ERR", join([*place, subcomponents.join([str(number), meaning, "HL70357"])])])
        else:
            where = join(place).rstrip(message.component) if fault.segment else ""
            segments.append(
                ["ERR", "", where, join([str(number), meaning, "HL70357"]), "E", "", "", "", reason]
            )
    lines = (message.separator.join(each).rstrip(message.separator) for each in segments)
    # MSA-2 is required, even where there was no control id to echo.
    text = "".join(
        f"{line}{message.separator * (line == f'MSA{message.separator}{code}')}\r" for line in lines
    )
    return text.translate({0x0B: None, 0x1C: None}).encode(message.encoding, "replace")


def _plain(text: str, message: Message) -> str:
    return text.translate(dict.fromkeys(map(ord, f"{message.separator}{message.delimiters}\r\n"), " "))
