capabilities: [office_tools]
policy:
  deny: [shred]
agents:
  reader: {only: [add, release]}
  triage:
    input: "ticket: str, tries: int = 0"
    output: "label: Literal['bug', 'question', 'spam'] | what kind it is, urgent: bool = false"
    only: [add]
    search: 0
    limits: {turns: 3}
    next:
      - {when: "label == 'bug' and not urgent", agent: responder, input: {kind: label}}
      - {when: "label != 'spam'", choose: [responder, counter], model: chooser}
  responder: {input: "ticket: str, kind: str = 'none'", capabilities: [add, same]}
  counter: {description: Counts words., input: "ticket: str", evaluator: "office_hooks:count"}
  adder: {output: "total: int", capabilities: [add]}
  looper: {evaluator: "office_hooks:echo", next: looper}
  planner: {evaluator: plan, capabilities: [add]}
  wary: {capabilities: [add, same, pay], policy: {ask: [add], deny: [same], allow: [pay]}}
  guarded:
    description: Edits pages.
    capabilities: [add]
    context: {Style: style.md}
    hooks:
      - office_hooks:PickPage
      - scope_guard: {model: scope, extract: "titles: list[str]"}
      - safety_guard: {model: safety}
  checked:
    search: 0
    hooks:
      - check: {function: "office_hooks:is_short", rounds: 1}
      - check: {judge: It is polite., model: judge}
  hooked: {capabilities: [pay], hooks: [{"office_hooks:Fee": {cents: 7}}]}
  tiered: {model: auto, search: 0}
  lead: {capabilities: [worker, lead], only: [worker, lead, meet, pay]}
  worker: {capabilities: [meet, pay, add]}
models:
  judge: {concurrency: 1}
  fast: {model: quick}
  heavy: {model: down}
