import re


def did_as_asked(output, expected):
    """The message matches each pattern in `says`, and as many pages changed as `changes` says."""
    said = all(re.search(each, output["message"], re.IGNORECASE) for each in expected["says"])
    return said and len(output["changed"]) == expected["changes"]
