"""`UserMemory` in each database. FADING_MEMORY_POSTGRES is PostgreSQL's connection string."""

import functools
import json
import random
import shutil
import sqlite3
import tempfile
import time
import unittest
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timezone
from itertools import chain
from pathlib import Path
from unittest import mock

import memory_user_tables
from memory_cli_import import store_conversation
from memory_engine import MemoryEngine
from memory_hooks_store import conversation_of
from memory_logs import read_log
from memory_logs_files import LoggedMessage
from memory_store import Database, MemoryStore, StoreError, database_of
from memory_user import UserMemory, users
from tests.histories import assistant, user
from tests.support import FIXTURES
from tests.test_store import AWKWARD, KILLS, POSTGRES, connect, processes
from tests.test_user import TODAY, crowd, texts

TABLES = ("", "_records", "_index", "_vectors", "_conversations", "_prompts", "_forgotten")


def embed(given):
    return [[len(text) % 7 + 1.0, text.count("a") - 2.0, 1.0] for text in given]


def write_until_killed(database, acknowledged):
    memory = UserMemory("victim", database(), embed=embed)
    while True:
        n = acknowledged.value + 1
        memory.add([user(f"Crate k{n}x{part} came today.") for part in "abc"], conversation=f"c{n}")
        acknowledged.value = n


def migrate_and_hang(database, is_halfway):
    """Stop for good inside the migration, once most of it has been run."""
    run = Database.run

    def stopping(db, sql, values=()):
        if sql.startswith("CREATE TABLE fading_user_repositories"):
            is_halfway.value = 1
            time.sleep(60)
        return run(db, sql, values)

    with mock.patch.object(Database, "run", stopping):
        UserMemory("me", database())


class Suite:
    def open(self, user_id="ana", **options):
        database = self.database()
        self.addCleanup(getattr(database, "close", int))
        self.store = MemoryStore(database)
        self.addCleanup(self.store.close)
        return UserMemory(user_id, self.store, **options)

    def rows(self):
        db = database_of(self.store)
        with db.transaction(write=False):
            return {table: db.run(f"SELECT * FROM fading_user{table}") for table in TABLES}

    def test_it_gives_the_answers_that_no_store_gives(self):
        for options in ({}, {"embed": embed}, {"max_tokens": 400}):
            name = str(list(options))
            plain, stored = UserMemory(name, **options), self.open(name, **options)
            for memory in (plain, stored):
                memory.add("Never call before noon.", time="2026-01-01")
                crowd(memory, 15)
                memory.forget(memory.search("mast")[0].mem_id)
            stored = self.open(name, **options)
            for request in ("Which keel did I paint?", "What did I do in March?", ""):
                prompts = [m.prompt(request, 300, time=TODAY) for m in (plain, stored)]
                self.assertEqual(*prompts)
                self.assertIn("Pier", prompts[0])
                self.assertEqual(*(texts(m.search(request, time=TODAY)) for m in (plain, stored)))

    def test_any_text_comes_back(self):
        self.open(AWKWARD).add(AWKWARD, key=AWKWARD, conversation=AWKWARD)
        self.assertEqual(texts(self.open(AWKWARD).search("DROP TABLE")), [AWKWARD])

    def test_users_do_not_reach_each_other(self):
        ana, bruno = self.open("ana"), self.open("bruno")
        (theirs,), (own,) = ana.add("I take warfarin."), bruno.add("I play the theremin.")
        self.assertEqual((bruno.search("warfarin"), bruno.forget(theirs.mem_id)), ([], False))
        ana.erase()
        self.assertEqual((ana.all(), bruno.all()), ([], [own]))

    def test_forget_and_erase_leave_no_row(self):
        memory = self.open(embed=embed)
        _, kept = memory.add("I take warfarin. I keep bees.", conversation="chat")
        memory.forget(memory.replace(memory.all()[0].mem_id, "I take apixaban.").mem_id)
        rows = self.rows()
        self.assertNotRegex(str(rows), "warfarin|apixaban")
        self.assertEqual((len(rows["_vectors"]), memory.search("bees")), (1, [kept]))
        memory.erase()
        self.assertEqual(self.rows(), {table: [] for table in TABLES})

    def test_what_was_added_without_the_hook_is_embedded_at_the_next_add(self):
        self.open().add("I keep bees.")
        asked = []
        memory = self.open(embed=lambda given: asked.extend(given) or embed(given))
        memory.add("I ride a Brompton.")
        memory.add("I play the theremin.")
        self.assertEqual(asked, ["I keep bees.", "I ride a Brompton.", "I play the theremin."])

    def test_workers_lose_nothing_and_store_a_conversation_once(self):
        def work(n):
            memory = self.open()
            memory.add(f"My locker at site {n} is L-{n}.")
            memory.add([user("I sold a crate today.")], conversation="shared")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(12)))
        self.assertEqual(len(self.open().all()), 13)

    def test_a_killed_writer_leaves_an_add_whole_or_not_at_all(self):
        context, rng = processes(), random.Random(0)
        acknowledged, memory = context.RawValue("q", 0), self.open("victim")
        for _ in range(max(3, KILLS // 10)):
            before = acknowledged.value
            writer = context.Process(target=write_until_killed, args=(self.database, acknowledged))
            writer.start()
            while acknowledged.value == before and writer.is_alive():
                time.sleep(0.001)
            time.sleep(rng.random() / 50)
            writer.kill()
            writer.join()
            memory.add([])  # waits for a commit that is still under way
            adds = len(found := texts(memory.all())) // 3
            self.assertIn(adds - acknowledged.value, (0, 1))
            self.assertGreater(adds, before)
            whole = [f"Crate k{n}x{p} came today." for n in range(1, adds + 1) for p in "abc"]
            self.assertEqual((found, len(self.rows()["_vectors"])), (whole, len(whole)))
            self.assertEqual(texts(memory.search(f"k{adds}xc", 1)), whole[-1:])

    def write_version(self, version):
        """The rows that release 36cc680 or 3d5e281 wrote, in its tables."""
        database = self.database()
        self.addCleanup(getattr(database, "close", int))
        source = f"{(FIXTURES / f'users_v{version}.db').as_uri()}?immutable=1"
        with MemoryStore(database) as store, closing(sqlite3.connect(source, uri=True)) as old:
            db = database_of(store)
            with db.transaction(write=True):
                for statement in chain(*memory_user_tables._MIGRATIONS[:version]):
                    db.run(statement.format(clustered=db.clustered))
                for table in TABLES[:-2] if version == 1 else TABLES:
                    if rows := old.execute(f"SELECT * FROM fading_user{table}").fetchall():
                        marks = ", ".join("?" * len(rows[0]))
                        db.run_many(f"INSERT INTO fading_user{table} VALUES ({marks})", rows)

    def check_second_version(self):
        was = json.loads((FIXTURES / "users_v2.json").read_text(encoding="utf-8"))
        memory = self.open("me")
        self.assertEqual(memory.add(was["chat"], conversation="chat"), [])
        with tempfile.TemporaryDirectory() as folder:
            for name, lines in was["logs"].items():
                (path := Path(folder, name)).write_text("\n".join(map(json.dumps, lines)))
                (chat,) = read_log(path).chats
                talk = conversation_of(chat, datetime.now(timezone.utc), chat[0].folder or None)
                self.assertEqual(store_conversation(memory, talk), 0, name)
        shop = [user("The lamp is out of stock."), assistant("I will order one.")]
        self.assertEqual(self.open("me", project="shop").add(shop, conversation="1"), [])
        found = [
            [m.mem_id, m.text, m.speaker, m.time.isoformat(), m.pinned, m.conversation, m.project]
            for m in memory.all()
        ]
        self.assertEqual(found, was["all"])
        self.assertIn("do you use?\nuser: A Langstroth.", memory.prompt("Langstroth"))

    def check_first_version(self):
        was = json.loads((FIXTURES / "users_v1.json").read_text(encoding="utf-8"))
        memory = self.open("me", embed=embed)
        self.assertEqual((users(self.store), len(self.rows()["_vectors"])), (["bo", "me"], 5))
        history = [user("I take warfarin. I keep bees."), assistant("Which hive do you use?")]
        for messages in (history, history[:1]):
            self.assertEqual(memory.add(messages, conversation="chat"), [])
        for log in was["logs"]:
            talk = conversation_of(
                [LoggedMessage(m, m.get("timestamp")) for m in log], datetime.now(timezone.utc)
            )
            self.assertEqual(store_conversation(memory, talk), 0)
        found = [[m.mem_id, m.text, m.speaker, m.time.isoformat(), m.pinned] for m in memory.all()]
        self.assertEqual(found, was["all"])
        self.assertEqual({(m.conversation, m.project) for m in memory.all()}, {(None, None)})
        memory.add(history[0]["content"], conversation="chat")
        self.assertEqual(texts(self.open("me").search("warfarin")), [])
        self.assertIn("do you use?\nuser: A Langstroth.", memory.prompt("Langstroth"))
        (desk,) = memory.add("My desk is 9.01.", key="desk")
        self.assertEqual(len(memory.history(desk.mem_id)), 3)
        (copy := UserMemory("me")).restore(memory.export())
        self.assertEqual((copy.add(history, conversation="chat"), copy.all()), ([], memory.all()))

    def test_the_first_version_opens_whole_for_workers_that_start_together(self):
        self.write_version(1)
        with ThreadPoolExecutor(4) as pool:
            self.assertEqual(set(pool.map(lambda _: len(self.open("bo").all()), range(4))), {1})
        self.check_first_version()

    def test_a_migration_that_is_killed_changes_nothing(self):
        self.write_version(1)
        self.kill_a_migration()
        self.check_first_version()

    def test_the_second_version_opens_whole_after_a_kill_for_workers_that_start_together(self):
        self.write_version(2)
        self.kill_a_migration()
        with ThreadPoolExecutor(4) as pool:
            self.assertEqual(set(pool.map(lambda _: len(self.open("me").all()), range(4))), {19})
        self.check_second_version()

    def test_the_first_export_opens_whole(self):
        was = json.loads((FIXTURES / "users_v2.json").read_text(encoding="utf-8"))
        self.open("me").restore(was["export"])
        self.check_second_version()

    def kill_a_migration(self):
        is_halfway = (context := processes()).RawValue("q", 0)
        worker = context.Process(target=migrate_and_hang, args=(self.database, is_halfway))
        worker.start()
        while not is_halfway.value and worker.is_alive():
            time.sleep(0.01)
        worker.kill()
        worker.join()
        self.assertTrue(is_halfway.value)

    def test_a_newer_version_is_refused(self):
        self.open()
        with (db := database_of(self.store)).transaction(write=True):
            db.run("UPDATE fading_user_version SET version = 4")
        self.assertRaisesRegex(StoreError, "version 4.*upgrade", self.open)

    def test_an_export_moves_here_and_beside_its_source(self):
        source = UserMemory("ana", project="api")
        source.add(AWKWARD, key=AWKWARD, conversation=AWKWARD)
        crowd(source, 3)
        for name in ("ana", "twin"):
            self.open(name, embed=embed).restore(source.export())
        self.open("twin").erase()
        self.assertEqual((self.open().all(), users(self.store)), (source.all(), ["ana"]))
        self.assertEqual(len(self.rows()["_vectors"]), 10)

    def test_a_damaged_row_is_the_stores_error(self):
        (memory := self.open()).add("I keep bees.")
        with (db := database_of(self.store)).transaction(write=True):
            db.run("UPDATE fading_user_records SET time = '2026-#1-05'")
        self.assertRaisesRegex(StoreError, "damaged", memory.all)

    def test_its_tables_stand_beside_the_engines(self):
        database = self.database()
        self.addCleanup(getattr(database, "close", int))
        with MemoryStore(database) as store:
            store.save("ana", MemoryEngine())
        self.open().erase()
        self.assertEqual(self.store.sessions(), ["ana"])


class TestSQLite(Suite, unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "memory.db")
        self.database = functools.partial(str, self.path)

    def on_disk(self):
        return b"".join(path.read_bytes() for path in self.path.parent.iterdir())

    def test_listing_the_users_makes_no_file(self):
        with tempfile.TemporaryDirectory() as folder:
            self.assertEqual((users(path := Path(folder, "typo.db")), path.exists()), ([], False))

    def test_no_trace_stays_in_the_files(self):
        with closing(sqlite3.connect(self.path)) as other:
            other.execute("PRAGMA journal_mode = WAL")
            memory, rng = self.open("zenobia"), random.Random(0)
            words = ["".join(rng.choices("bdfghkmpqvwxz", k=12)) for _ in range(400)]
            for start in range(0, 400, 20):
                memory.add([user(f"I own a {word}.") for word in words[start : start + 20]])
            for word in words[::20]:
                self.assertIn(word.encode(), self.on_disk())
                memory.forget(memory.search(word)[0].mem_id)
                self.assertNotIn(word[:10].encode(), self.on_disk())
            memory.erase()
            self.assertEqual([w for w in (*words, "zenobia") if w.encode() in self.on_disk()], [])

    def test_the_file_of_the_first_version_opens_whole(self):
        shutil.copy(FIXTURES / "users_v1.db", self.path)
        self.check_first_version()

    def test_the_file_of_the_second_version_opens_whole(self):
        shutil.copy(FIXTURES / "users_v2.db", self.path)
        self.check_second_version()

    def test_a_database_of_the_first_schema_opens_whole(self):
        def engines():
            with closing(sqlite3.connect(self.path)) as db:
                return [line for line in db.iterdump() if "fading_memory" in line]

        shutil.copy(FIXTURES / "store_v1.db", self.path)
        before = engines()
        with UserMemory("ana", self.path) as memory:
            memory.forget(memory.add("I take warfarin. I keep bees.")[0].mem_id)
        self.assertEqual(texts(self.open().all()), ["I keep bees."])
        self.assertEqual(engines(), before)
        self.assertGreater(len(before), 8)


@unittest.skipUnless(POSTGRES, "FADING_MEMORY_POSTGRES is not set")
class TestPostgreSQL(Suite, unittest.TestCase):
    driver, autocommit = "psycopg", False

    def setUp(self):
        admin, schema = connect(self.driver, "public", True), f"test_{uuid.uuid4().hex}"
        self.addCleanup(admin.close)
        admin.cursor().execute(f"CREATE SCHEMA {schema}")
        self.addCleanup(admin.cursor().execute, f"DROP SCHEMA {schema} CASCADE")
        self.database = functools.partial(connect, self.driver, schema, self.autocommit)


class TestPostgreSQLWithPsycopg2InAutocommit(TestPostgreSQL):
    driver, autocommit = "psycopg2", True
