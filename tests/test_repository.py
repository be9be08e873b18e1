"""Which repository a session belongs to, and what `status` and `shown` say of it."""

import shutil

from memory_repository import OFF_SWITCH, checkout_at
from tests.transcripts import Codex, Gemini, TranscriptCase

RULE, FINDING = "Never edit the generated parser.", "The lexer drops the last token."
ORIGIN = "https://git.example/acme/parser.git"


def set_origin(folder, url):
    config = f'[core]\n\tbare = false\n[remote "origin"]\n\turl = {url}\n'
    (folder / ".git/config").write_text(config, encoding="utf-8")


def switch_branch(folder, name):
    (folder / ".git/HEAD").write_text(f"ref: refs/heads/{name}\n", encoding="utf-8")


class RepositoryCase(TranscriptCase):
    def learn(self, folder=None, **options):
        log = self.begin(folder=folder, **options)
        log.exchange(RULE, FINDING)
        self.stop(log)
        return log

    def clone(self, name, url):
        folder = self.new_repository(name)
        set_origin(folder, url)
        return folder

    def replace_repository(self):
        shutil.rmtree(self.repository)
        self.new_repository(self.repository.name)


class TestIdentity(RepositoryCase):
    def test_a_moved_repository_keeps_its_memory_and_leaves_none_behind(self):
        self.learn()
        moved = self.repository.rename(self.folder / "archive")
        self.new_repository(self.repository.name)
        self.assertIn(RULE, self.start(moved))
        self.assertEqual(self.start(self.repository), "")

    def test_two_repositories_that_swap_places(self):
        other = self.new_repository("other")
        self.learn()
        self.start(other)
        parked = other.rename(self.folder / "parked")
        self.repository.rename(other)
        parked.rename(self.repository)
        self.assertIn(RULE, self.start(other))
        self.assertEqual(self.start(self.repository), "")

    def test_a_new_clone_has_the_memory_by_any_form_of_the_origin(self):
        set_origin(self.repository, ORIGIN)
        self.learn()
        shutil.rmtree(self.repository)
        urls = ["git@git.example:acme/parser.git", "ssh://git@GIT.example:2222/acme/parser/"]
        for number, url in enumerate(urls):
            self.assertIn(RULE, self.start(self.clone(f"clone{number}", url)), url)

    def test_a_fork_and_another_host_have_none_of_it(self):
        set_origin(self.repository, ORIGIN)
        self.learn()
        urls = ["https://git.example/ana/parser.git", "https://hub.example/acme/parser.git"]
        for number, url in enumerate(urls):
            self.assertEqual(self.start(self.clone(f"clone{number}", url)), "", url)

    def test_a_copy_of_a_template_that_has_got_its_own_origin(self):
        set_origin(self.repository, ORIGIN)
        self.learn()
        set_origin(self.repository, "https://git.example/ana/shop.git")
        self.assertEqual(self.start(self.clone("second", ORIGIN)), "")

    def test_an_origin_that_was_added_during_the_last_session(self):
        log = self.learn()
        set_origin(self.repository, ORIGIN)
        log.exchange("Push it.", "It is pushed.")
        self.stop(log)
        shutil.rmtree(self.repository)
        self.assertIn(RULE, self.start(self.clone("again", ORIGIN)))

    def test_a_folder_that_became_a_repository_during_the_last_session(self):
        folder = self.folder / "sketch"
        folder.mkdir()
        log = self.learn(folder)
        (folder / ".git").mkdir()
        log.exchange("Put it under git.", "It has a first commit.")
        self.stop(log)
        self.assertIn(RULE, self.start(folder.rename(self.folder / "product")))

    def test_another_repository_in_its_place_has_a_memory_of_its_own(self):
        self.learn()
        self.replace_repository()
        log = self.begin("second")
        log.exchange("Draw the logo.", "It is drawn.")
        self.stop(log)
        self.assertEqual(self.users_words("--project", self.repository), ["Draw the logo."])

    def test_an_import_does_not_give_it_the_rest_of_an_old_session(self):
        log = self.learn()
        log.exchange("Mend the lexer.", "It is mended.")
        self.replace_repository()
        self.ok("import", log.path)
        self.assertEqual(self.said("--project", self.repository), [])
        self.assertIn("Mend the lexer.", self.users_words())

    def test_credentials_are_no_part_of_an_origin(self):
        for login in ("ci:glpat-77xq@", "glpat-77xq@", "a@b.example:77xq@", "ci:77/xq@"):
            set_origin(self.repository, f"https://{login}git.example/acme/parser?key=77xq")
            self.assertEqual(checkout_at(self.repository).origin, "git.example/acme/parser")

    def test_credentials_are_not_stored(self):
        set_origin(self.repository, "https://ci:glpat-77xq@git.example/acme/parser.git")
        self.learn()
        stored = b"".join(file.read_bytes() for file in self.store.parent.iterdir())
        self.assertIn(b"git.example/acme/parser", stored)
        self.assertNotIn(b"77xq", stored)

    def test_an_at_sign_in_the_path_does_not_hide_the_host(self):
        set_origin(self.repository, "https://git.example:8443/@acme/parser")
        self.assertEqual(checkout_at(self.repository).origin, "git.example/@acme/parser")


class TestChangeOfFolder(RepositoryCase):
    def setUp(self):
        super().setUp()
        self.other = self.new_repository("library")
        self.log = self.begin()
        self.log.user(RULE)
        self.log.folder = self.other
        self.log.model(FINDING)

    def assert_stays(self):
        self.assertEqual(len(self.said("--project", self.repository)), 2)
        self.assertEqual(self.said("--project", self.other), [])

    def test_a_session_stays_where_it_started(self):
        self.stop(self.log)
        self.assert_stays()

    def test_so_does_its_import(self):
        self.ok("import", self.log.path)
        self.assert_stays()

    def test_the_switch_of_a_folder_that_it_passed_through_counts(self):
        (self.other / OFF_SWITCH).touch()
        self.log.folder = self.repository
        self.log.model("I am back.")
        self.stop(self.log)
        self.assertEqual(self.said(), [])
        self.log.exchange("Mend the lexer.", "It is mended.")
        self.stop(self.log)
        self.assertEqual(self.users_words(), ["Mend the lexer."])


class TestBranches(RepositoryCase):
    def test_the_last_session_is_that_of_this_branch_and_a_rule_is_for_all(self):
        self.learn(gitBranch="spike")
        switch_branch(self.repository, "main")
        self.assertIn(RULE, self.start())
        self.assertNotIn(FINDING, self.start())
        switch_branch(self.repository, "spike")
        self.assertIn(FINDING, self.start())

    def test_a_log_that_names_no_branch_has_the_one_that_is_checked_out(self):
        switch_branch(self.repository, "fix/lexer")
        self.learn(agent=Gemini)
        self.assertIn(f"(on branch fix/lexer): {FINDING}", self.ok("search", "lexer"))

    def test_a_log_that_names_only_its_first_branch(self):
        switch_branch(self.repository, "main")
        log = self.learn(agent=Codex, git={"branch": "main"})
        switch_branch(self.repository, "spike")
        log.exchange("Try another way.", "The lexer is gone.")
        self.stop(log)
        self.assertIn(f"(on branch main): {FINDING}", self.ok("list"))
        self.assertIn("(on branch spike): The lexer is gone.", self.ok("list"))


class TestStatusAndShown(RepositoryCase):
    def status(self, folder=None):
        return self.data("status", "--project", folder or self.repository)

    def test_status_makes_no_file(self):
        self.assertIn("not made yet", self.ok("status", "--project", self.repository))
        self.assertFalse(self.store.exists())
        self.assertEqual(list((self.repository / ".git").iterdir()), [])

    def test_status_counts_what_is_held_here_and_elsewhere(self):
        self.learn()
        self.ok("remember", "I read diffs.")
        other = self.new_repository("other")
        self.assertEqual(self.status()["held"], {"here": 2, "everywhere": 1, "elsewhere": 0})
        self.assertEqual(self.status(other)["held"], {"here": 0, "everywhere": 1, "elsewhere": 2})

    def test_status_follows_a_move_and_gives_ids_that_can_be_forgotten(self):
        self.learn()
        moved = self.repository.rename(self.folder / "archive")
        self.assertEqual(self.status(moved)["repository"], str(moved))
        rule = self.status(moved)["start"][0]
        self.assertRegex(self.ok("status", "--project", moved), f"{rule['mem_id']} .*{RULE}")
        self.ok("forget", rule["mem_id"])
        self.assertNotIn(RULE, self.start(moved))

    def test_both_say_that_it_is_off(self):
        self.learn()
        (self.repository / OFF_SWITCH).touch()
        self.assertEqual(self.status()["start"], [])
        for command in ("status", "shown"):
            self.assertIn("switched off", self.ok(command, "--project", self.repository))

    def test_shown_has_the_text_and_its_ids_for_this_repository_only(self):
        self.learn()
        told = self.start()
        shown = self.ok("shown", "--project", self.repository)
        self.assertIn(told, shown)
        for item in self.data("list"):
            self.assertIn(item["mem_id"], shown)
        self.assertNotIn(RULE, self.ok("shown", "--project", self.new_repository("other")))
