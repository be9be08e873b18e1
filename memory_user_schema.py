"""`UserMemory`'s tables, and their migrations. docs/storage.md describes them."""

from __future__ import annotations

from memory_store import Database, StoreError

__all__: list[str] = []  # for the library's own use

_FIRST_TABLES = {
    "fading_user": """(
        name TEXT PRIMARY KEY, owner BIGINT NOT NULL, next_place BIGINT NOT NULL,
        passages BIGINT NOT NULL, terms BIGINT NOT NULL, tokens BIGINT NOT NULL,
        dimensions BIGINT NOT NULL, embedded BIGINT NOT NULL)""",
    "fading_user_records": """(
        at DOUBLE PRECISION NOT NULL, wording BIGINT, text TEXT NOT NULL,
        voice TEXT NOT NULL, name TEXT NOT NULL, time TEXT NOT NULL, kind TEXT NOT NULL,
        worth DOUBLE PRECISION NOT NULL, standing DOUBLE PRECISION NOT NULL, expires TEXT,
        place BIGINT NOT NULL, part BIGINT NOT NULL, session BIGINT NOT NULL, answers BIGINT,
        slot BIGINT, layer TEXT NOT NULL, repeats BIGINT NOT NULL, tokens BIGINT NOT NULL,
        owner BIGINT NOT NULL, PRIMARY KEY (owner, place, part))""",
    "fading_user_index": """(
        owner BIGINT NOT NULL, block BIGINT NOT NULL, term TEXT NOT NULL, postings TEXT NOT NULL,
        PRIMARY KEY (owner, block, term)){clustered}""",
    "fading_user_vectors": """(
        owner BIGINT NOT NULL, wording BIGINT NOT NULL, signs BYTEA NOT NULL, vector BYTEA NOT NULL,
        PRIMARY KEY (owner, wording))""",
    "fading_user_conversations": """(
        owner BIGINT NOT NULL, conversation BIGINT NOT NULL, seen TEXT NOT NULL,
        place BIGINT NOT NULL, PRIMARY KEY (owner, conversation))""",
    "fading_user_prompts": """(
        owner BIGINT NOT NULL, conversation BIGINT NOT NULL, day TEXT NOT NULL, text TEXT NOT NULL,
        since BIGINT NOT NULL, PRIMARY KEY (owner, conversation))""",
}
RECORDS = "fading_user_records"
LASTING = "kind IN ('fact', 'taste')"
_FIRST_INDEXES = {  # of the records: a column, and which of them it covers
    "times": ("at", "voice <> 'reply'"),
    "lasting": ("at", LASTING),
    "rules": ("standing", "standing > 0"),
    "wordings": ("wording", "wording IS NOT NULL"),
    "slots": ("slot", "slot IS NOT NULL"),
}
_MIGRATIONS = (  # each list makes the next version
    [
        *(f"CREATE TABLE {name} {columns}" for name, columns in _FIRST_TABLES.items()),
        *(
            f"CREATE INDEX fading_user_{name} ON {RECORDS} (owner, {column}) WHERE {covers}"
            for name, (column, covers) in _FIRST_INDEXES.items()
        ),
    ],
    [
        f"ALTER TABLE {RECORDS} ADD COLUMN returns BIGINT NOT NULL DEFAULT 0",
        *(
            f"ALTER TABLE {RECORDS} ADD COLUMN {name} TEXT"
            for name in ("conversation", "project", "key")
        ),
        "ALTER TABLE fading_user ADD COLUMN origin BIGINT NOT NULL DEFAULT 0",
        f"""CREATE INDEX fading_user_threads ON {RECORDS} (owner, conversation, place)
            WHERE conversation IS NOT NULL""",
        f"""CREATE INDEX fading_user_projects ON {RECORDS} (owner, project, session)
            WHERE project IS NOT NULL""",
        """CREATE TABLE fading_user_forgotten (
            owner BIGINT NOT NULL, mark BIGINT NOT NULL, place BIGINT NOT NULL,
            part BIGINT NOT NULL, said DOUBLE PRECISION NOT NULL,
            forgotten DOUBLE PRECISION NOT NULL, PRIMARY KEY (owner, mark, place, part))""",
        """CREATE TABLE fading_user_sessions (
            owner BIGINT NOT NULL, session BIGINT NOT NULL, project TEXT,
            at DOUBLE PRECISION NOT NULL,
            state TEXT NOT NULL, shown TEXT NOT NULL, PRIMARY KEY (owner, session))""",
        "DELETE FROM fading_user_prompts",
        "ALTER TABLE fading_user_prompts RENAME COLUMN day TO until",
        "CREATE TABLE fading_user_version (version INTEGER NOT NULL)",
        "INSERT INTO fading_user_version VALUES (2)",
    ],
    [
        f"ALTER TABLE {RECORDS} ADD COLUMN branch TEXT",
        f"ALTER TABLE {RECORDS} ADD COLUMN message BIGINT",
        f"ALTER TABLE {RECORDS} ADD COLUMN opening BIGINT",
        "ALTER TABLE fading_user_conversations ADD COLUMN at DOUBLE PRECISION",
        "ALTER TABLE fading_user_conversations ADD COLUMN name TEXT",
        "ALTER TABLE fading_user_conversations ADD COLUMN exchange BIGINT NOT NULL DEFAULT -1",
        """CREATE TABLE fading_user_seen (
            person BIGINT NOT NULL, mark BIGINT NOT NULL, state TEXT NOT NULL,
            PRIMARY KEY (person, mark)){clustered}""",
        """CREATE TABLE fading_user_repositories (
            owner BIGINT NOT NULL, id TEXT NOT NULL, project TEXT NOT NULL, origin TEXT NOT NULL,
            folder TEXT NOT NULL, PRIMARY KEY (owner, id))""",
        "UPDATE fading_user_version SET version = 3",
    ],
)
OWNED_TABLES = (  # each has a column `owner`
    *_FIRST_TABLES,
    "fading_user_forgotten",
    "fading_user_sessions",
    "fading_user_repositories",
)


def prepare_tables(db: Database) -> None:
    """Make our tables, or bring them up to date in one transaction."""
    with db.transaction(write=False):
        if _version(db) == len(_MIGRATIONS):
            return
    try:
        _migrate(db)
    except StoreError as error:
        step = "its users' tables must be made or upgraded first, by a process that may write"
        raise StoreError(f"{error}; {step}") from error


def _migrate(db: Database) -> None:
    with db.transaction(write=True):
        db.lock_setup()
        for statements in _MIGRATIONS[_version(db) :]:  # another worker may have been first
            for statement in statements:
                db.run(statement.format(clustered=db.clustered))


def _version(db: Database) -> int:
    if not db.has_table("fading_user_version"):
        return int(db.has_table("fading_user"))
    versions = [version for (version,) in db.run("SELECT version FROM fading_user_version")]
    if len(versions) != 1 or versions[0] not in range(2, len(_MIGRATIONS) + 1):
        raise StoreError(
            f"{db.name}: its users' tables have version {versions[0] if versions else 'none'}, and "
            f"this release reads up to {len(_MIGRATIONS)}; upgrade fading-memory"
        )
    return int(versions[0])
