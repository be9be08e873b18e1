"""The server in a real subprocess, through the SDK's own client."""

import os
import sys
import tempfile
import unittest
from pathlib import Path

from memory_user import UserMemory
from tests.histories import assistant, user
from tests.support import ROOT, needs

INSTALLED = os.environ.get("FADING_MEMORY_COMMAND")  # to test a wheel, and not this folder


@needs("mcp")
class TestServer(unittest.IsolatedAsyncioTestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.store = Path(folder.name, "memory.db")

    def client(self, who="ana", *more, **options):
        from mcp import Client, StdioServerParameters

        command, *arguments = [INSTALLED] if INSTALLED else [sys.executable, "-m", "memory_cli"]
        arguments += ["mcp", "--user", who, "--store", str(self.store), *more]
        folder = self.store.parent if INSTALLED else ROOT
        return Client(StdioServerParameters(command=command, args=arguments, cwd=folder), **options)

    async def call(self, client, tool, is_error=False, **arguments):
        result = await client.call_tool(tool, arguments)
        self.assertEqual(result.is_error, is_error, result)
        return result.content[0].text

    async def test_remember_restart_search_forget(self):
        async with self.client(mode="legacy") as client:
            tools = (await client.list_tools()).tools
            served = [(tool.name, tool.description, tool.input_schema) for tool in tools]
            declared = UserMemory("ana").tools("anthropic")
            self.assertEqual(served, [tuple(tool.values()) for tool in declared])
            await self.call(client, "remember", text="Ana keeps bees in Zürich.")
        async with self.client() as client:
            self.assertIn("Ana keeps bees in Zürich.", client.instructions)
            shown = await client.get_prompt("memory", {"request": "Any bees?"})
            self.assertIn("Ana keeps bees", shown.messages[0].content.text)
            found = await self.call(client, "search_memory", query="bees")
            await self.call(client, "forget_memory", id=found.split()[0])
            self.assertIn("Nothing", await self.call(client, "search_memory", query="bees"))
        self.assertNotIn(b"bees", self.store.read_bytes())

    async def test_in_a_project(self):
        here = str(self.store.parent.resolve())
        with UserMemory("ana", self.store, project=here) as memory:
            said = [user("Why twice?"), assistant("The listener is added on each reconnect.")]
            memory.add(said, conversation="monday")
        async with self.client("ana", "--project", here) as client:
            await self.call(client, "remember", text="Run make check first.")
            await self.call(client, "remember", text="I read diffs.", scope="person")
            await self.call(client, "remember", True, text="I read diffs.", scope="all")
            self.assertRegex(await self.call(client, "recent_sessions"), r"(?s)twice.*reconnect")
            found = await self.call(client, "search_memory", query="listener")
            opened = await self.call(client, "search_memory", query=found.split()[0])
            self.assertIn("Why twice?", opened)
        with UserMemory("ana", self.store) as memory:
            self.assertEqual([each.project for each in memory.all()], [here, here, here, None])

    async def test_the_off_switch_counts_from_the_next_call(self):
        async with self.client("ana", "--project", str(self.store.parent)) as client:
            await self.call(client, "remember", text="Run make check first.")
            self.store.with_name(".fading-memory-off").touch()
            self.assertIn(
                "switched off", await self.call(client, "search_memory", True, query="make")
            )

    async def test_bad_calls_are_answered_and_other_users_are_out_of_reach(self):
        with UserMemory("ana", self.store) as ana, UserMemory("bo", self.store) as bo:
            (hers,) = ana.add("I keep bees.")
            bo.add("I keep wasps \ud83d.")
            async with self.client("bo") as client:
                await self.call(client, "forget_memory", True, id=hers.mem_id, user_id="ana")
                await self.call(client, "remember", True, text=5)
                await self.call(client, "search_memory", True)
                with self.assertRaisesRegex(Exception, "the tools are remember"):
                    await client.call_tool("erase", {})
                found = await self.call(client, "search_memory", query="keep bees wasps")
                self.assertRegex(found, r"\A[^\n]*wasps[^\n]*\Z")
            self.assertEqual(ana.all(), [hers])
