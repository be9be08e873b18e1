"""Compare `estimate_tokens` with o200k_base on text files. Needs tiktoken.

python3 tools/compare_tokens.py chat.txt output.jsonl module.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

import tiktoken

from memory_engine import estimate_tokens

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    encoding = tiktoken.get_encoding("o200k_base")
    for name in sys.argv[1:]:
        text = Path(name).read_text(encoding="utf-8")
        exact = max(1, len(encoding.encode_ordinary(text)))
        print(f"{estimate_tokens(text) / exact - 1:+.1%} on {exact:,} tokens  {name}")
