from chordal import Hook, Result


def count(ticket):
    return {"words": len(ticket.split())}


def echo(prompt):
    return "again"


def is_short(answer):
    return "Use at most 20 characters." if len(answer) > 20 else None


class PickPage(Hook):
    def initialize(self, turn):
        if len(titles := turn.kept["scope"]["titles"]) > 1:
            turn.show("page", f"The page is {turn.ask('Which page?', titles)}.")


class Fee(Hook):
    def __init__(self, cents):
        self.cents = cents

    def before_call(self, call, arguments):
        arguments["cents"] += self.cents
        return arguments

    def after_call(self, call, result):
        call.keep("receipt", result.content)
        return Result("done")

    def error(self, turn, error):
        return f"sorry: {error}"

    def terminate(self, turn, outcome):
        return outcome.replace(output=[outcome.output, turn.kept.get("receipt")])
