"""The other end of `Project.call`."""

import asyncio
import os
import pickle
import sys
from pathlib import Path

path = Path(sys.argv[1])
function, arguments = pickle.loads(path.read_bytes())
result = function(*arguments)
path.write_bytes(pickle.dumps(asyncio.run(result) if asyncio.iscoroutine(result) else result))
os._exit(0)
