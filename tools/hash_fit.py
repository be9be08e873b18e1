"""Print a hash of all that `fit` returns over some logs. A refactoring must leave it as it is.

python3 tools/hash_fit.py logs.jsonl 8000
"""

import hashlib
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # not needed once installed

from data_loader import load_histories
from memory_context import MemoryContext
from memory_replay import Replay
from memory_report import make_parser, positive, run


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("logs")
    parser.add_argument("budget", type=positive, help="tokens beyond the system prompt")
    args = parser.parse_args()
    digest = hashlib.sha256()
    for log in load_histories(args.logs):
        replay = Replay(log)
        context = MemoryContext(args.budget + replay.system_tokens)
        for point in replay.points:
            digest.update(json.dumps(context.fit(log[:point])).encode())
    print(digest.hexdigest())


if __name__ == "__main__":
    run(main)
