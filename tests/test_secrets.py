"""What is masked, and what only speaks of secrets."""

import unittest

from memory_secrets import masked, secrets_in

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
    "Always pin numpy==1.26.4, and pin react to 18.2.",
    "Connect the LED to pin 13, and set pin=4.",
    "The bug is that token=None reaches refresh.",
    "Call login(password=password, token=response.token) first.",
    'Use password=os.environ["DB_PASS"] or PASSWORD=${DB_PASS}.',
    "The password is stored in the vault.",
    "The passphrase is stored in the vault.",
    "The token is JWT, and the cookie: session.",
    "Run 20260105143004_add_users.sql, then 20260105143012.",
    "Open http://localhost:3000/@ana/posts now.",
    "Log in with Google/GitHub.",
    "The login is at /auth/login.",
    "Ich habe mein Passwort vergessen.",
    "パスワードを忘れました。",
    "Esqueci minha senha do banco.",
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

    def test_a_value_is_masked_whole(self):
        for form, secret in (
            ("DB_PASSWORD={}", "no&treal;77x"),
            ("password={} is set", "Not(real77x"),
            ("Use postgres://app:{}@db/app", "not@real/77x"),
            ("connect(password={})", "notreal77x"),
            ("Open https://example.com/?token={}&page=2", "notreal77x"),
            ("My passphrase is {}. Keep it.", "purple otter lantern tide"),
            ("My password is {}.", "correct horse battery staple"),
            ("Log in with admin / {}", "Notreal77!"),
            ("The creds are admin:{}", "Notreal77!"),
            ("The login for staging is ana@example.com / {}.", "tulip"),
        ):
            self.assertEqual(masked(form.format(secret)), form.format("***"))

    def test_in_the_languages_whose_rules_are_known(self):
        passwords = (
            "Mi contraseña es {}|Minha senha do banco é {}|Mon mot de passe est {}"
            "|Mein Kennwort lautet {}.|La mia password è {}|Mijn wachtwoord is {}"
            "|Mitt lösenord är {}|Мой пароль: {}|Moje hasło to {}|Moje heslo je {}|Şifrem: {}"
            "|我的密码是{}，别忘了|パスワードは{}です|비밀번호는 {}입니다|मेरा पासवर्ड: {} है"
            "|كلمة المرور هي {}|رمز عبور: {}|הסיסמה שלי היא {}|รหัสผ่านคือ {}"
        )
        codes = "meine Geheimzahl lautet {}|暗証番号は{}です|Мой пин-код {}|Mi PIN es {}"
        for forms, secrets in ((passwords, ("notreal2026!", "tulip")), (codes, ("5931",))):
            for form in forms.split("|"):
                for secret in secrets:
                    self.assertEqual(masked(form.format(secret)), form.format("***"))

    def test_ordinary_text_is_left(self):
        self.assertEqual([masked(text) for text in ORDINARY], list(ORDINARY))

    def test_a_card_ends_before_its_expiry_date(self):
        for card in ("4242 4242 4242 4242", "4242424242424242", "3782 822463 10005"):
            for after in (".", " 12/29", " 09/28 123", " 00/00"):
                self.assertEqual(masked(f"Pay with {card}{after}"), f"Pay with ***{after}")
        self.assertEqual(masked("My PIN is 4821."), "My PIN is ***.")
        self.assertEqual(masked("my pin is 4821"), "my pin is ***")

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
