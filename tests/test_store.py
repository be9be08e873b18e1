"""One suite for both databases. FADING_MEMORY_POSTGRES is PostgreSQL's connection string."""

import asyncio
import functools
import importlib
import json
import multiprocessing
import os
import random
import shutil
import sqlite3
import tempfile
import time
import unittest
import uuid
from contextlib import closing, nullcontext
from pathlib import Path
from unittest import mock

from memory_engine import MemoryEngine, RecencyOnlyBaseline
from memory_search import SearchIndex
from memory_store import ConflictError, MemoryStore, StoreError
from tests.support import FIXTURES, POLICIES, fact, fewer, play, random_calls

POSTGRES = os.environ.get("FADING_MEMORY_POSTGRES")
KILLS = int(os.environ.get("FADING_MEMORY_KILLS", "4"))
AWKWARD = "a\0b \ud800 \ud83d\ude00 😀 ␛0041 \\u0000 '); DROP TABLE fading_memory; -- %s ?"


def processes():
    """New processes that share no connection with this one, and where possible start quickly."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.test_user_storage", "psycopg", "psycopg2"])
    return context


def connect(driver, schema, autocommit, **options):
    connection = importlib.import_module(driver).connect(
        POSTGRES, options=f"-c search_path={schema}", **options
    )
    connection.autocommit = autocommit
    return connection


def add_one_at_a_time(database, worker):
    with MemoryStore(database()) as store:
        for n in range(10):
            while True:
                store.load("shared", engine := MemoryEngine())
                count = int(engine.get("count").content) if engine.is_present("count") else 0
                engine.register("count", str(count + 1), 0)
                engine.register(f"{worker}-{n}", "text", 0)
                try:
                    store.save("shared", engine)
                    break
                except ConflictError:
                    continue


def write_until_killed(database, acknowledged):
    store = MemoryStore(database())
    store.load("victim", engine := RecencyOnlyBaseline(2))
    while True:
        turn = engine.current_turn + 1
        for key in "abc":
            engine.register(f"{key}{turn}", key * 3000, turn)
        engine.step(turn)
        store.save("victim", engine)
        acknowledged.value = turn


class Suite:
    def open(self, **options):
        database = self.database()
        self.addCleanup(getattr(database, "close", int))
        store = MemoryStore(database, **options)
        self.addCleanup(store.close)
        return store

    def loaded(self, make=MemoryEngine, session="s"):
        self.assertTrue(self.store.load(session, engine := make()))
        return engine

    def saved(self, count=3, make=MemoryEngine):
        self.store = self.open()
        self.assertFalse(self.store.load("s", engine := make()))
        play(engine, [("register", f"m{n}", fact(n), 1) for n in range(count)])
        self.store.save("s", engine)
        return engine

    def test_every_policy_resumes_exactly(self):
        store = self.open()
        for seed, (name, policy) in enumerate([*POLICIES.items()] * 2):
            make = functools.partial(policy, token_budget=90 if seed < len(POLICIES) else None)
            rng, steady, restarted, session = random.Random(seed), make(), make(), f"{name}{seed}"
            for call in random_calls(seed, fewer(150)):
                self.assertEqual(play(restarted, [call]), play(steady, [call]))
                if rng.random() < 0.15:
                    store.save(session, restarted)
                    if rng.random() < 0.6:
                        self.assertTrue(store.load(session, restarted := make()))
            self.assertEqual(restarted.to_dict(), steady.to_dict())
        self.assertEqual(len(store.sessions()), 2 * len(POLICIES))

    def test_another_policy_or_setting_is_refused(self):
        self.saved(make=RecencyOnlyBaseline)
        self.assertRaisesRegex(ValueError, "policy", self.store.load, "s", MemoryEngine())
        self.assertRaisesRegex(
            ValueError, "window_size", self.store.load, "s", RecencyOnlyBaseline(3)
        )

    def test_a_save_writes_only_what_changed(self):
        engine = self.saved(200)
        engine.recall("m7", 2)
        with mock.patch.object(self.store._db, "run_many", wraps=self.store._db.run_many) as many:
            self.store.save("s", engine)
        self.assertEqual(sum(len(call.args[1]) for call in many.call_args_list), 1)
        self.assertEqual(self.loaded().to_dict(), engine.to_dict())

    def test_a_conflict_overwrites_nothing(self):
        first, second = self.saved(), self.loaded()
        first.forget("m0")
        self.store.save("s", first)
        second.forget("m1")
        for stale in (second, MemoryEngine()):
            self.assertRaises(ConflictError, self.open().save, "s", stale)
        self.assertEqual(self.loaded().to_dict(), first.to_dict())
        self.assertEqual((self.store.delete("s"), self.store.delete("s")), (True, False))
        self.assertRaises(ConflictError, self.store.save, "s", first)
        self.assertEqual(self.store.sessions(), [])

    def test_after_a_failed_save_the_next_writes_all_that_is_owed(self):
        engine = self.saved()
        transaction = self.store._db.transaction

        def commit_then_lose_the_answer(write):
            stack = mock.MagicMock(__enter__=lambda _: inner.__enter__())
            inner = transaction(write)
            stack.__exit__ = lambda _, *details: inner.__exit__(*details) or 1 / 0
            return stack

        for n, fault in enumerate(
            [
                (self.store, "_write_archive", lambda *_: 1 / 0),
                (self.store._db, "transaction", commit_then_lose_the_answer),
            ]
        ):
            engine.register("m0", f"version {n}", 2)
            with mock.patch.object(*fault):
                self.assertRaises(ZeroDivisionError, self.store.save, "s", engine)
            engine.register(f"new{n}", "text", 2)
            self.open().save("s", engine)
            self.assertEqual(self.loaded().to_dict(), engine.to_dict())
        self.assertEqual([old.content for old in self.store.archived("s")], [fact(0), "version 0"])

    def test_a_lock_times_out_with_a_clear_error(self):
        engine = self.saved()
        impatient = self.open(timeout=0.05)
        engine.forget("m0")
        with self.store._db.transaction(write=True):
            self.store._head("s", lock=True)
            self.assertRaisesRegex(StoreError, "lock", impatient.save, "s", engine)
        impatient.save("s", engine)
        self.assertFalse(self.loaded().is_present("m0"))

    def test_the_archive(self):
        engine = self.saved(2, lambda: RecencyOnlyBaseline(5, token_budget=22))
        engine.register("m1", "I keep bees.", 2, metadata={"k": 1})
        play(engine, [("register", "m2", fact(2) * 2, 3), ("step", 3), ("step", 8)])
        self.store.save("s", engine)
        archive = self.store.archived("s")
        expected = [("m1", 2, "corrected"), ("m0", 3, "budget"), ("m1", 8, "faded")]
        self.assertEqual([(old.mem_id, old.turn, old.reason) for old in archive], expected)
        index = SearchIndex()
        for old in archive:
            index.add(old.mem_id, old.content)
        self.assertEqual((index.search("bee")[0][0], archive[-1].metadata), ("m1", {"k": 1}))
        engine.register("m1", "unsaved", 9)
        engine.step(99)
        engine.forget("m1")
        self.store.save("s", engine)
        self.assertEqual([old.mem_id for old in self.store.archived("s")], ["m0", "m2"])
        self.store.delete("s")
        self.assertEqual(self.store.archived("s"), [])

    def test_the_archive_can_be_capped_or_off(self):
        for limit, expected in ((2, ["2", "3"]), (0, [])):
            store, engine = self.open(archive_limit=limit), MemoryEngine()
            for n in range(5):
                engine.register("a", str(n), n)
                store.save(f"limit {limit}", engine)
            self.assertEqual([old.content for old in store.archived(f"limit {limit}")], expected)

    def test_turning_the_archive_off_keeps_what_is_in_it(self):
        engine = MemoryEngine()
        for store, texts in ((self.open(), "12"), (self.open(archive_limit=0), "34")):
            store.load("s", engine)
            for text in texts:
                engine.register("a", text, 1)
            store.save("s", engine)
        self.assertEqual([old.content for old in store.archived("s")], ["1"])

    def test_load_dict_and_saving_under_a_second_name(self):
        engine = self.saved()
        engine.load_dict(MemoryEngine().to_dict())
        for session in ("s", "copy", "s", "copy"):
            engine.register(uuid.uuid4().hex, "text", 1)
            self.store.save(session, engine)
            self.assertEqual(self.loaded(session=session).to_dict(), engine.to_dict())

    def test_a_used_engine_cannot_leak_into_a_new_or_deleted_session(self):
        engine = self.saved()
        self.store.delete("s")
        for session in ("other", "s"):
            self.assertFalse(self.store.load(session, engine))
            self.assertRaisesRegex(ValueError, "new engine", self.store.save, session, engine)
        self.assertEqual(self.store.sessions(), [])

    def test_one_new_sessions_items_cannot_become_anothers(self):
        store, engine = self.open(), MemoryEngine()
        self.assertFalse(store.load("alice", engine))
        engine.register("secret", fact(1), 1)
        for _ in range(2):
            self.assertFalse(store.load("bob", engine))
            self.assertRaisesRegex(ValueError, "new engine", store.save, "bob", engine)
            store.save("alice", engine)
            self.assertRaisesRegex(ValueError, "new engine", store.save, "bob", engine)
        self.assertEqual(store.sessions(), ["alice"])

    def test_a_reload_does_not_let_one_session_become_a_missing_one(self):
        engine = self.saved()
        for session in ("s", "carol", "s"):
            self.store.load(session, engine)
        self.assertRaisesRegex(ValueError, "new engine", self.store.save, "carol", engine)
        self.assertEqual(self.store.sessions(), ["s"])

    def test_the_archive_in_pages(self):
        engine = self.saved()
        for n in range(7):
            engine.register("m0", f"version {n}", 2)
        self.store.save("s", engine)
        first, before = self.store.archive_page("s", 4)
        engine.register("m0", "written between two pages", 3)
        self.store.save("s", engine)
        second, end = self.store.archive_page("s", 3, before=before)
        self.assertEqual((first + second, end), (self.store.archived("s")[-2::-1], None))
        self.assertEqual(self.store.archive_page("nobody"), ([], None))
        self.assertRaisesRegex(ValueError, "limit", self.store.archive_page, "s", 0)

    @unittest.skipUnless(hasattr(os, "fork"), "needs fork")
    def test_a_forked_process_is_refused(self):
        engine = self.saved()

        def use():
            for action in (self.loaded, self.store.sessions, lambda: self.store.save("s", engine)):
                self.assertRaisesRegex(StoreError, "another process", action)
            self.store.close()

        child = multiprocessing.get_context("fork").Process(target=use)
        child.start()
        child.join()
        self.assertEqual((child.exitcode, self.loaded().to_dict()), (0, engine.to_dict()))

    def test_saving_a_copy_does_not_cancel_an_erasure(self):
        engine = self.saved()
        engine.register("m0", "corrected", 2)
        self.store.save("s", engine)
        engine.forget("m0")
        for session in ("copy", "s"):
            self.store.save(session, engine)
        self.assertEqual(self.store.archived("s"), [])

    def test_any_text_round_trips(self):
        self.store, long_id = self.open(), random.Random(0).randbytes(9000).hex()
        self.store.load(AWKWARD, engine := MemoryEngine())
        for mem_id in (AWKWARD, long_id, ""):
            engine.register(mem_id, AWKWARD, 1, metadata={AWKWARD: [AWKWARD]})
            engine.register(mem_id, AWKWARD * 2, 1)
        self.store.save(AWKWARD, engine)
        self.assertEqual(self.loaded(session=AWKWARD).items(), engine.items())
        self.assertEqual(
            (self.store.sessions(), self.store.archived(AWKWARD)[0].content), ([AWKWARD], AWKWARD)
        )

    def test_a_newer_schema_or_a_damaged_row_is_refused(self):
        self.saved()
        for damage, error, action in (
            ("UPDATE fading_memory_items SET fields = '[1]'", "corrupt", self.loaded),
            ("UPDATE fading_memory_items SET fields = '{'", "corrupt", self.loaded),
            ("UPDATE fading_memory SET version = 2", "version 2", self.open),
        ):
            with self.store._db.transaction(write=True):
                self.store._db.run(damage)
            self.assertRaisesRegex(StoreError, error, action)

    def test_eight_processes_lose_no_update(self):
        with processes().Pool(8) as pool:
            pool.starmap(add_one_at_a_time, [(self.database, worker) for worker in range(8)], 1)
        self.store = self.open()
        engine = self.loaded(session="shared")
        self.assertEqual((engine.get("count").content, engine.working_set_size()), ("80", 81))

    def test_a_killed_writer_loses_nothing_acknowledged(self):
        context, rng, self.store = (
            processes(),
            random.Random(0),
            self.open(),
        )
        acknowledged = context.RawValue("q", 0)
        for _ in range(KILLS):
            before = acknowledged.value
            writer = context.Process(target=write_until_killed, args=(self.database, acknowledged))
            writer.start()
            while acknowledged.value == before and writer.is_alive():
                time.sleep(0.001)
            time.sleep(rng.random() / 100)
            writer.kill()
            writer.join()
            self.assertLess(writer.exitcode, 0 if os.name == "posix" else 2**32)
            with self.store._db.transaction(
                write=True
            ):  # wait for a commit that is still under way
                self.store._head("victim", lock=True)
            engine = self.loaded(lambda: RecencyOnlyBaseline(2), "victim")
            turn = engine.current_turn
            self.assertIn(turn - acknowledged.value, (0, 1))
            expected = [f"{key}{t}" for t in range(1, turn + 1) for key in "abc"]
            found = [item.mem_id for item in (*self.store.archived("victim"), *engine.items())]
            self.assertEqual(found, expected)


class TestSQLite(Suite, unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "agent.db")
        self.database = functools.partial(str, self.path)

    def on_disk(self):
        return b"".join(path.read_bytes() for path in self.path.parent.iterdir())

    def test_erased_text_is_gone_from_the_wal_file(self):
        with closing(sqlite3.connect(self.path)) as other:
            other.execute("PRAGMA journal_mode = WAL")
            self.test_erased_text_is_gone_from_the_disk()
            self.saved()
            other.execute("BEGIN")
            other.execute("SELECT * FROM fading_memory_items").fetchall()
            impatient = self.open(timeout=0.05)
            with self.assertLogs("memory_store", "WARNING"):
                self.assertTrue(impatient.delete("s"))
            other.rollback()
            impatient.close()
            self.assertNotIn(fact(0).encode(), self.on_disk())

    def test_erased_text_is_gone_from_the_disk(self):
        engine = self.saved()
        engine.register("m0", "corrected", 2)
        self.store.save("s", engine)
        for text, erase in (
            (fact(0), lambda: engine.forget("m0") and self.store.save("s", engine)),
            (fact(1), lambda: self.store.delete("s")),
        ):
            self.assertIn(text.encode(), self.on_disk())
            erase()
            self.assertNotIn(text.encode(), self.on_disk())

    def test_a_full_disk(self):
        engine = self.saved()
        engine.register("big", "x" * 10**5, 2)
        self.store._db.run("PRAGMA max_page_count = 1")
        self.assertRaisesRegex(StoreError, "full", self.store.save, "s", engine)
        self.assertFalse(self.loaded().is_present("big"))
        self.open().save("s", engine)
        self.assertEqual(self.loaded().to_dict(), engine.to_dict())

    def test_a_file_that_is_not_ours_is_left_untouched(self):
        with closing(sqlite3.connect(self.path)) as other:
            other.execute("CREATE TABLE recipes (name)")
        ours = (FIXTURES / "store_v1.db").read_bytes()
        for data in (self.path.read_bytes(), b"Dear diary, " * 99, b"x", ours[:5000]):
            self.path.write_bytes(data)
            self.assertRaisesRegex(StoreError, "agent.db", self.open)
            self.assertEqual(self.path.read_bytes(), data)

    def test_a_version_1_database_opens_whole(self):
        shutil.copy(FIXTURES / "store_v1.db", self.path)
        store = self.open()
        for name, state in json.loads(
            (FIXTURES / "states_v1.json").read_text(encoding="utf-8")
        ).items():
            self.assertTrue(store.load(name, engine := POLICIES[name](token_budget=90)))
            self.assertEqual(engine.to_dict(), state)
            self.assertEqual(
                {old.reason for old in store.archived(name)} - {"faded", "budget"}, {"corrected"}
            )
            store.save(name, engine)

    def test_bad_arguments(self):
        self.assertRaisesRegex(TypeError, "path or a PostgreSQL", MemoryStore, 5)
        self.assertRaisesRegex(StoreError, "unable to open", MemoryStore, self.path / "no" / "x.db")
        for text in (
            "postgresql://ada:hunter2@db/app",
            "dbname=app password=hunter2",
            "sqlite:///a",
        ):
            with self.assertRaisesRegex(ValueError, "connection string") as caught:
                MemoryStore(text)
            self.assertNotIn("hunter2", str(caught.exception))
        store = self.open()
        self.assertRaisesRegex(TypeError, "session_id", store.save, 5, MemoryEngine())
        self.assertRaisesRegex(TypeError, "engine", store.load, "s", {})
        store.close()
        self.assertRaisesRegex(StoreError, "closed", store.sessions)


@unittest.skipUnless(POSTGRES, "FADING_MEMORY_POSTGRES is not set")
class TestPostgreSQL(Suite, unittest.TestCase):
    driver, autocommit = "psycopg", False

    def setUp(self):
        admin = connect(self.driver, "public", True)
        self.addCleanup(admin.close)
        self.admin = admin.cursor()
        self.schema = self.new("SCHEMA", "CASCADE")
        self.database = functools.partial(
            connect, self.driver, self.schema, autocommit=self.autocommit
        )

    def new(self, kind, dropping, creating=""):
        name = f"test_{uuid.uuid4().hex}"
        self.admin.execute(f"CREATE {kind} {name} {creating}")
        self.addCleanup(self.admin.execute, f"DROP {kind} {name} {dropping}")
        return name

    def store_on(self, path, **options):
        connection = connect(self.driver, path, self.autocommit, **options)
        self.addCleanup(connection.close)
        return MemoryStore(connection)

    def test_a_tenant_gets_tables_of_its_own(self):
        self.saved()
        tenant = self.store_on(f"{self.new('SCHEMA', 'CASCADE')},{self.schema}")
        tenant.save("t", MemoryEngine())
        self.assertEqual((tenant.sessions(), self.store.sessions()), (["t"], ["s"]))
        connection = tenant._db.connection
        connection.cursor().execute(
            f"SET search_path = {self.new('SCHEMA', 'CASCADE')},{self.schema}"
        )
        connection.commit()
        self.assertRaisesRegex(StoreError, "open a new store", tenant.sessions)

    def test_the_first_releases_tables_further_down_the_path_are_refused_with_both_steps(self):
        self.saved()
        self.admin.execute(f"COMMENT ON TABLE {self.schema}.fading_memory IS NULL")  # as it left it
        tenant = self.new("SCHEMA", "CASCADE")
        with self.assertRaisesRegex(StoreError, f"put {self.schema} first.*only {tenant}"):
            self.store_on(f"{tenant},{self.schema}")
        self.assertEqual(self.store_on(f"{self.schema},{tenant}").sessions(), ["s"])
        self.store_on(tenant)
        self.assertEqual(self.store_on(f"{tenant},{self.schema}").sessions(), [])

    def test_a_tenant_without_a_schema_is_refused_and_the_default_path_works(self):
        self.saved()
        with self.assertRaisesRegex(StoreError, "'nobody' is missing.*CREATE SCHEMA"):
            self.store_on(f"nobody,{self.schema}")
        self.assertEqual(self.store_on(f'"$user",{self.schema}').sessions(), ["s"])

    def test_a_database_that_cannot_hold_every_text(self):
        for encoding in ("LATIN1", "SQL_ASCII"):
            name = self.new(
                "DATABASE", "(FORCE)", f"ENCODING {encoding} LOCALE 'C' TEMPLATE template0"
            )
            self.assertRaisesRegex(
                StoreError, f"{encoding}.*UTF8", self.store_on, "public", dbname=name
            )

    def test_erased_text_outlasts_vacuum_and_not_vacuum_full(self):
        engine, table = self.saved(), f"{self.schema}.fading_memory_items"
        engine.forget("m2")
        self.store.save("s", engine)
        for vacuum, is_there in (("VACUUM", True), ("VACUUM FULL", False)):
            self.admin.execute(f"{vacuum} {table}")
            self.admin.execute("CHECKPOINT")
            self.admin.execute("SELECT pg_read_binary_file(pg_relation_filepath(%s))", (table,))
            self.assertEqual(fact(2).encode() in bytes(self.admin.fetchone()[0]), is_there)

    def test_the_drivers_other_modes(self):
        for n, (options, mode) in enumerate(self.modes()):
            connection = self.database(**options)
            with self.subTest(options), closing(connection), mode(connection):
                self.store, engine = MemoryStore(connection), MemoryEngine()
                for text in ("first", AWKWARD):
                    engine.register("a", text, 1)
                    self.store.save(f"s{n}", engine)
                self.assertRaises(ConflictError, self.store.save, f"s{n}", MemoryEngine())
                with self.assertRaisesRegex(StoreError, "zero"), self.store._db.transaction(True):
                    self.store._db.run("UPDATE fading_memory SET version = 1 / (version - 1)")
                self.assertEqual(self.loaded(session=f"s{n}").to_dict(), engine.to_dict())
                self.assertEqual(self.open().archived(f"s{n}")[0].content, "first")

    def modes(self):
        import psycopg

        yield {}, psycopg.Connection.pipeline
        yield {"prepare_threshold": 0}, nullcontext
        yield {"prepare_threshold": 0, "autocommit": True}, psycopg.Connection.pipeline
        for factory in (psycopg.rows.dict_row, psycopg.rows.scalar_row):
            yield {"row_factory": factory}, nullcontext
        for factory in (psycopg.ClientCursor, psycopg.RawCursor):
            yield {"cursor_factory": factory}, nullcontext

    def test_an_async_connection(self):
        import psycopg

        async def open_one():
            async with await psycopg.AsyncConnection.connect(POSTGRES) as connection:
                MemoryStore(connection)

        self.assertRaisesRegex(TypeError, "async connection", asyncio.run, open_one())

    def test_a_lost_connection(self):
        engine = self.saved()
        engine.forget("m0")
        self.admin.execute(
            "SELECT pg_terminate_backend(%s, 5000)", (self.store._db.connection.info.backend_pid,)
        )
        self.assertRaises(StoreError, self.store.save, "s", engine)
        self.store = self.open()
        self.store.save("s", engine)
        self.assertEqual(self.loaded().to_dict(), engine.to_dict())

    def test_the_connection_stays_the_users(self):
        store = self.open()
        store._db.connection.cursor().execute("BEGIN" if self.autocommit else "SELECT 1")
        self.assertRaisesRegex(StoreError, "inside a transaction", store.sessions)
        store.close()
        self.assertFalse(store._db.connection.closed)


class TestPostgreSQLWithPsycopg2InAutocommit(TestPostgreSQL):
    driver, autocommit = "psycopg2", True

    def modes(self):
        from psycopg2 import extras

        for factory in (extras.DictCursor, extras.RealDictCursor, extras.NamedTupleCursor):
            yield {"cursor_factory": factory}, nullcontext

    def test_an_async_connection(self):
        import psycopg2

        with closing(psycopg2.connect(POSTGRES, async_=True)) as connection:
            self.assertRaisesRegex(TypeError, "async connection", MemoryStore, connection)
