"""Run the real coding agents headless, with a clean environment and a scratch home."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests.mock_model import MockModel


def needs(program):
    return unittest.skipUnless(shutil.which(program), f"needs {program} on the PATH")


class AgentCase(unittest.TestCase):
    def setUp(self):
        self.home = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, self.home, ignore_errors=True)
        self.folder = self.home / "tides"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "DO_NOT_TRACK": "1"}
        self.model = MockModel()
        self.addCleanup(self.model.stop)
        self.run_it("git", "init", "-q", self.folder, cwd=self.home)

    def run_it(self, *command, cwd=None):
        options = {"env": self.env, "input": "", "capture_output": True, "text": True}
        done = subprocess.run(command, cwd=cwd or self.folder, timeout=300, check=False, **options)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def settings(self, name, text):
        file = self.home / name
        file.parent.mkdir()
        file.write_text(text, encoding="utf-8")

    def claude(self, url, key="mock"):
        """Each of these points the agent at `url`, and gives the command that takes a prompt."""
        self.env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}
        self.env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        return ["claude", "-p"]

    def codex(self, url, key="mock"):
        self.env["MOCK_KEY"] = key
        self.settings(
            ".codex/config.toml",
            f"""model = "mock"
            model_provider = "mock"
            check_for_update_on_startup = false
            analytics.enabled = false
            features.plugins = false
            model_providers.mock = {{ name = "mock", base_url = "{url}", env_key = "MOCK_KEY" }}
            """,
        )
        return ["codex", "exec", "--dangerously-bypass-hook-trust"]

    def gemini(self, url):
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
        }
        self.settings(".gemini/settings.json", json.dumps(settings))
        self.env |= {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "mock"}
        self.env |= {"GEMINI_CLI_TRUST_WORKSPACE": "true"}
        return ["gemini", "-m", "gemini-2.5-flash", "-p"]
