"""CPU time for each request, and peak memory, of the model gateway alone.

Start the benchmark's mock model, then: python benchmarks/gateway.py http://127.0.0.1:7400/v1
With the mock's `--delay 2` and `--threads 1000`, a thousand requests are in flight at once.
"""

import argparse
import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor

from chordal.core.model import ModelRequest
from chordal.llm.gateway import Gateway
from chordal.settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--requests", type=int, default=3000)
    args = parser.parse_args()

    gateway = Gateway(Settings.load(openai_base_url=args.url, openai_api_key="mock"), {})
    gateway.warm()
    prompt = json.dumps({"turns": 3, "fanout": 4, "seed": 1})
    request = ModelRequest("mock", [{"role": "user", "content": prompt}])

    def work(_thread: int) -> None:
        for _ in range(args.requests // args.threads):
            gateway.complete(request)

    start = time.process_time()
    with ThreadPoolExecutor(args.threads) as pool:
        list(pool.map(work, range(args.threads)))
    cpu = (time.process_time() - start) / args.requests * 1000
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{cpu:.2f} CPU ms a request, {peak} MB at the peak")
    gateway.close()


if __name__ == "__main__":
    main()
