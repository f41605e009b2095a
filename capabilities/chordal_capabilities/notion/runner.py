"""Runs inside the sandbox, where Chordal can't be imported: gives a script its names."""

import json
import linecache
import logging
import sys
import traceback

import httpx
import notion_client

NAME = "script.py"


def main() -> None:
    given = json.load(sys.stdin)
    # The proxy adds TLS, the token and the version, and it does the waiting and retrying.
    notion = notion_client.Client(
        client=httpx.Client(verify=False),
        base_url=given["url"],
        timeout_ms=3_600_000,
        retry=False,
        log_level=logging.ERROR,
    )
    names = {
        "__name__": "__main__",
        "notion": notion,
        "pages": given["pages"],
        "collect_paginated_api": notion_client.collect_paginated_api,
        "iterate_paginated_api": notion_client.iterate_paginated_api,
    }
    linecache.cache[NAME] = (0, None, given["code"].splitlines(keepends=True), NAME)
    try:
        exec(compile(given["code"], NAME, "exec"), names)
    except Exception as error:
        own = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == NAME]
        lines = [*traceback.format_list(own[-10:]), *traceback.format_exception_only(error)]
        sys.exit("".join(lines).rstrip())


if __name__ == "__main__":
    main()
