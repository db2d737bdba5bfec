"""usage: target.py NBYTES [NAME]. Exposes zeros, prints its export, and then makes no call."""

import hashlib
import sys

import pinfold

memory = bytearray(int(sys.argv[1]))
with pinfold.Team(name=sys.argv[2] if sys.argv[2:] else None) as team:
    team.expose(memory)
    print(team.export().hex(), flush=True)
    for _ in sys.stdin:
        print(hashlib.sha256(memory).hexdigest(), flush=True)
