"""The layout of a node's database and of its journal."""

FORMAT = 1

# These two stand in the database and again in the journal, which a restore leaves alone.
LEDGER = """
CREATE TABLE ledger (          -- one row for each message, written before it is sent
    entry INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    strategy TEXT NOT NULL,
    kind TEXT NOT NULL,
    recipient TEXT NOT NULL,   -- empty for a broadcast
    epoch INTEGER NOT NULL,
    version INTEGER NOT NULL,
    size INTEGER NOT NULL,
    sha256 TEXT NOT NULL,
    epsilon REAL,              -- the lifetime budget then in force; these four are NULL without a guarantee
    delta REAL,
    rho REAL,
    cost REAL                  -- the part of rho that each of its patients spent
);
CREATE INDEX ledger_by_channel ON ledger (kind, recipient, epoch, version);
CREATE TABLE spent (           -- keyed hashes of each record that took part in a release, and of its patient
    entry INTEGER NOT NULL,
    key INTEGER NOT NULL,
    patient INTEGER NOT NULL,
    PRIMARY KEY (entry, key)
) WITHOUT ROWID;
"""

JOURNAL = LEDGER + "".join(
    f"CREATE TRIGGER no_{change}_{table} BEFORE {change} ON {table} "
    "BEGIN SELECT raise(ABORT, 'the journal is append-only'); END;"
    for table in ("ledger", "spent")
    for change in ("update", "delete")
)

SPENT_BY_PATIENT = "CREATE INDEX spent_by_patient ON spent (patient)"

DATABASE = f"""{LEDGER}
CREATE UNIQUE INDEX spent_by_key ON spent (key);
{SPENT_BY_PATIENT};

CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;  -- JSON
CREATE TABLE counts (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE schemas (id INTEGER PRIMARY KEY, content TEXT NOT NULL UNIQUE);    -- every revision, as JSON

CREATE TABLE records (         -- those still to be learned, or still to meet their window
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    key INTEGER NOT NULL,
    patient INTEGER,           -- NULL where the patient is blank
    releasable INTEGER NOT NULL,
    happened REAL NOT NULL,    -- the record's own time, else its arrival
    arrived REAL NOT NULL,
    due REAL NOT NULL,         -- it belongs to the first window that closes at or after this
    label INTEGER NOT NULL,    -- -1 until known
    schema INTEGER NOT NULL,
    cells BLOB NOT NULL,       -- little-endian float32
    learned INTEGER NOT NULL DEFAULT 0,
    closed INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX records_to_learn ON records (happened) WHERE learned = 0 AND label >= 0;
CREATE INDEX records_unlabelled ON records (arrived) WHERE label < 0;
CREATE TABLE seen (key INTEGER PRIMARY KEY, seq INTEGER NOT NULL);
CREATE TABLE labels (key INTEGER PRIMARY KEY, label INTEGER NOT NULL, arrived REAL NOT NULL);  -- early ones
CREATE TABLE forgotten (patient INTEGER PRIMARY KEY);

CREATE TABLE cases (           -- under strategy `vote`: each patient's latest record, to answer from
    pseudonym INTEGER PRIMARY KEY,  -- under the consortium's key
    patient INTEGER NOT NULL,
    happened REAL NOT NULL,
    arrived REAL NOT NULL,
    schema INTEGER NOT NULL,
    cells BLOB NOT NULL
);
CREATE INDEX cases_by_patient ON cases (patient);
CREATE INDEX cases_by_arrival ON cases (arrived);
CREATE TRIGGER forget_case AFTER INSERT ON forgotten
BEGIN DELETE FROM cases WHERE patient = new.patient; END;
CREATE TABLE questions (       -- from `wardmesh ask` to the daemon, and back
    name TEXT PRIMARY KEY,
    at REAL NOT NULL,
    deadline REAL NOT NULL,    -- seconds from when it is sent
    question BLOB,             -- NULL once sent
    verdict BLOB
);

CREATE TABLE state (
    strategy TEXT NOT NULL,
    part TEXT NOT NULL,
    schema INTEGER NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (strategy, part)
);
CREATE TABLE timers (name TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE models (
    version INTEGER PRIMARY KEY AUTOINCREMENT,
    at REAL NOT NULL,
    records INTEGER NOT NULL,
    schema INTEGER NOT NULL,
    content BLOB NOT NULL
);

CREATE TABLE outbox (          -- the bytes of each channel's latest message, and of any not yet due
    entry INTEGER PRIMARY KEY,
    leaves REAL,               -- NULL while it awaits approval
    decision TEXT,             -- 'approved' or 'refused', until the node has acted on it
    sealed BLOB NOT NULL,
    before BLOB                -- the noised state to go back to on a refusal
);
CREATE TABLE held (            -- the latest message taken in on each of the peers' channels
    sender TEXT NOT NULL,
    kind TEXT NOT NULL,
    recipient TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    version INTEGER NOT NULL,
    receipt BLOB NOT NULL,     -- the sender's signature, which proves to it that we hold this
    at REAL NOT NULL,
    PRIMARY KEY (sender, kind, recipient)
) WITHOUT ROWID;
CREATE TABLE confirmed (       -- which peer was seen to hold which of our messages
    entry INTEGER NOT NULL,
    member TEXT NOT NULL,
    PRIMARY KEY (entry, member)
) WITHOUT ROWID;

CREATE TABLE periods (         -- counts of how mesh and alone scored records before learning them
    number INTEGER PRIMARY KEY,
    first_at REAL NOT NULL,
    last_at REAL NOT NULL,
    records INTEGER NOT NULL,
    tally BLOB NOT NULL,
    groups BLOB NOT NULL
);
CREATE TABLE summaries (name TEXT PRIMARY KEY, content BLOB NOT NULL);  -- the monitor's other counts
CREATE TABLE quality (         -- each column's values that did not fit the schema
    name TEXT PRIMARY KEY,
    records INTEGER NOT NULL,
    out_of_range INTEGER NOT NULL,
    unknown INTEGER NOT NULL
) WITHOUT ROWID;

CREATE TABLE audit (seq INTEGER PRIMARY KEY, content TEXT NOT NULL, hash TEXT NOT NULL);
"""
