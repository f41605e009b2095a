agents:
  lead:
    description: Answers a broad question from the notes.
    system: >
      Split the question into narrow ones, and call `researcher` for all of them in one turn.
      Then answer, naming the source of each finding.
    capabilities: [researcher]
    only: [researcher, search_files, read_file]
    limits: {tokens: 200000}
  researcher:
    description: Answers one narrow question from the notes.
    system: Search the files under notes/, and report only what they say.
    input: "question: str"
    output: "finding: str, source: str | the file that says so"
    capabilities: [search_files, read_file]
    limits: {turns: 6}
