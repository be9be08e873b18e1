"""What is masked, and what only speaks of secrets."""

import unittest

from memory_text import masked, secrets_in

WITH_A_DIGIT = (
    "pw: {}",
    "My password's {}",
    "user ana, pass {}",
    "db_pass={}",
    "password - {}",
    "My password is now {}",
    "I use {} as my password.",
    "redis://:{}@cache.example.com",
    "The password for the router is {} I think",
    "I changed my wifi password to {}.",
    "my api key is {}",
    "Authorization: Bearer {}",
    "docker login -u bob -p {}",
    "mysql -u root -p{} shop",
    "sshpass -p {} ssh bob@example.com",
    "curl -u bob:{} https://example.com",
    '{{"client_secret": "{}"}}',
    "AWS_SECRET_ACCESS_KEY={}",
    "Mein Passwort ist {}",
    "{} is my password",
)
A_PLAIN_WORD = (
    "My password is {}.",
    "The passcode is {}",
    "export DB_PASS={}",
    "ftp://ana:{}@example.com",
    "password: {}",
)
ORDINARY = (
    "The secretary is Anna-Lena.",
    "My password manager is Bitwarden.",
    "The token limit is 4096.",
    "I forgot my password and need to reset it.",
    "My favourite cookie is oatmeal.",
    "The token is expired, so the password is never checked.",
    "The secret to this bug is caching.",
    "My password is wrong.",
    "My bus pass is 30 euros.",
    "I pass 3 shops on my way.",
    "What is my password?",
    "token_count=512, next_page_token=p2x9",
    "My order is 4242 4242 4242 4241.",
    "Pin it to the wall.",
    "I need to pass CS101 this term.",
    "My boarding pass is 14C.",
    "I'm the bearer of bad news.",
    "I forgot my password - again.",
)


class TestSecrets(unittest.TestCase):
    def test_typed_secrets(self):
        for secret, forms in (("notreal77x", WITH_A_DIGIT + A_PLAIN_WORD), ("tulip", A_PLAIN_WORD)):
            for form in forms:
                self.assertEqual(
                    masked(form.format(secret)).replace('"***"', "***"),
                    form.format("***").replace('"***"', "***"),
                )

    def test_a_key_is_known_by_its_shape_alone(self):
        for start in ("AKIA", "ASIA", "AIza", "sk-", "ghp_", "glpat-", "hf_", "xoxb-"):
            self.assertEqual(masked(f"Try {start}{'NOTREAL7' * 4} now."), "Try *** now.", start)

    def test_a_password_may_hold_any_sign(self):
        for secret in ("Summer(2024)!", "p@ss;word1"):
            self.assertEqual(
                masked(f"My password is {secret} I think"), "My password is *** I think"
            )

    def test_ordinary_text_is_left(self):
        self.assertEqual([masked(text) for text in ORDINARY], list(ORDINARY))

    def test_a_card_ends_before_its_expiry_date(self):
        for card in ("4242 4242 4242 4242", "4242424242424242", "3782 822463 10005"):
            for after in (".", " 12/29", " 09/28 123", " 00/00"):
                self.assertEqual(masked(f"Pay with {card}{after}"), f"Pay with ***{after}")
        self.assertEqual(masked("My PIN is 4821."), "My PIN is ***.")

    def test_a_private_key_ends_with_its_last_line(self):
        begin, end = (f"-----{edge} RSA PRIVATE KEY-----" for edge in ("BEGIN", "END"))
        for body in ("bm90IGEga2V5", f"{'QUJD' * 16}\nQQ=="):
            self.assertEqual(
                masked(f"Here\n{begin}\n{body}\n{end}\nIt is old"), "Here\n***\nIt is old"
            )
        self.assertEqual(masked(f"{begin}\n{'QUJD' * 16}\nIt was cut"), "***\nIt was cut")

    def test_a_secret_that_is_known_is_masked_where_nothing_names_it(self):
        known = secrets_in("My password is tulip77.")
        self.assertEqual(
            masked("I will log in with tulip77 now.", known), "I will log in with *** now."
        )
