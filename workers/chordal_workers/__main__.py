from chordal_workers.console import main

main()
