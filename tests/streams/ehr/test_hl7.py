import gzip
from itertools import pairwise

import hl7
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.streams.ehr.kit import ANN, mapped, rows
from wardmesh.streams.ehr.hl7.acknowledgement import acknowledgements
from wardmesh.streams.ehr.hl7.message import MAX_MESSAGE_BYTES
from wardmesh.streams.ehr.hl7.mllp import Frames, framed
from wardmesh.streams.ehr.hl7.reading import Hl7Reader
from wardmesh.streams.ehr.plan import EventPlan

READER = Hl7Reader(EventPlan(mapped(hl7={"processing": ["P", "T", "D"]}), "hl7"))
OPEN, RESULTS, _ = ANN.messages()


def answers(message):
    """As another parser reads them."""
    received = READER.read(message)
    return [hl7.parse(each.decode("latin-1")) for each in acknowledgements(received.message, received.fault)]


def codes(message):
    return [each["MSA.F1"] for each in answers(message)]


def test_every_sample_message_is_answered_as_it_asks(data):
    paths = sorted(data.glob("hl7v2-*/**/*.hl7.gz"))
    assert len(paths) == 111
    for path in paths:
        message = gzip.decompress(path.read_bytes())
        header = [*message.decode("utf-8-sig").splitlines()[0].split("|"), *[""] * 16]
        accept, application = (each if each in ("AL", "NE") else "" for each in header[14:16])
        expected = ["CA"] * (accept == "AL") + ["AA"] * (application == "AL" or not (accept or application))
        assert codes(message) == expected, (path.name, READER.read(message).fault)
        assert {each["MSA.F2"] for each in answers(message)} <= {header[9]}


@pytest.mark.parametrize(
    ("message", "code", "error"),
    [
        (b"hello", "AE", "100"),
        (OPEN.replace(b"ADT^A04", b"XYZ^Z01"), "AR", "200"),
        (OPEN.replace(b"ADT^A04", b"ADT^A99"), "AR", "201"),
        (OPEN.replace(b"|2.5.1", b"|3.0"), "AR", "203"),
        (OPEN.replace(b"7001", b""), "AE", "101"),
        (OPEN.replace(b"PID", b"ZID"), "AE", "100"),
        (RESULTS.replace(b"20240301100500", b"yesterday"), "AE", "102"),
        (OPEN + b"NTE|" + b"x" * MAX_MESSAGE_BYTES, "AE", "104"),
    ],
    ids=range(8),
)
def test_a_bad_message_gets_the_standards_error(message, code, error):
    [answer] = answers(message)
    assert (answer["MSA.F1"], answer["ERR.F3.R1.C1"]) == (code, error)
    assert "7001" not in str(answer) and "yesterday" not in str(answer)


@pytest.mark.parametrize(
    ("asked", "sound", "faulty"),
    [
        ("AL|AL", "CA AA", "CE"),
        ("ER|SU", "AA", "CE"),
        ("NE|ER", "", "AE"),
        ("NE|NE", "", ""),
        ("SU|", "CA", ""),
    ],
)
def test_enhanced_acknowledgement(asked, sound, faulty):
    message = OPEN.replace(b"|2.5.1", f"|2.5.1|||{asked}".encode())
    assert (codes(message), codes(message.replace(b"7001", b""))) == (sound.split(), faulty.split())


def test_what_is_not_wanted_is_accepted_and_ignored():
    for message in (OPEN.replace(b"ADT^A04", b"SIU^S12"), OPEN.replace(b"|P|", b"|T|")):
        assert codes(message) == ["AA"] and not rows([message])


@pytest.mark.parametrize(
    "respell",
    [
        lambda message: b"\xef\xbb\xbf" + message.replace(b"\r", b"\n"),
        lambda message: message.replace(b"\r", b"\r\n").replace(b"Chest pain", b"N\xe4ch\\T\\t\nChest pain"),
        lambda message: message.translate(bytes.maketrans(b"|^~\\&", b"#!@$%")),
        lambda message: message.replace(b"^~\\&", b"^~\\&#").replace(b"Chest ", b"\\H\\Chest\\X20\\"),
        lambda message: message.replace(b"202403011", b"202403010").replace(b"+0000", b"-1000"),
        lambda message: message.replace(b"+0000", b"").replace(b"00||", b"00+0000||", 1),
    ],
)
def test_spellings(respell):
    assert rows([respell(each) for each in ANN.messages()]) == rows(ANN.messages())


@given(st.lists(st.integers(0, 1500)))
def test_frames_may_be_split_anywhere(cuts):
    stream, frames = b"\r\n".join([framed(OPEN), b"\x0bMSH|given up", framed(RESULTS)]), Frames()
    ends = [0, *sorted(cuts), len(stream)]
    assert [each for a, b in pairwise(ends) for each in frames.feed(stream[a:b])] == [
        OPEN,
        RESULTS,
    ]


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 9), st.binary(max_size=3)), max_size=6))
def test_damage_is_answered_and_never_raises(edits):
    for message in map(bytearray, ANN.messages()):
        for at, length, new in edits:
            message[at : at + length] = new
        received = READER.read(bytes(message))
        [answer] = acknowledgements(received.message, received.fault, original=True)
        assert answer.startswith(b"MSH") and b"\x1c" not in answer
