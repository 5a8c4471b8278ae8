format: jb-book
root: index
parts:
  - caption: Start here
    chapters:
      - file: primer
  - caption: The trials
    chapters:
      - file: transfer
      - file: transfer_controls
      - file: wafer
      - file: wafer_controls
      - file: bicam
      - file: bicam_controls
      - file: ascent
      - file: ascent_controls
      - file: fact
      - file: fact_controls
      - file: metrics
  - caption: The verdict
    chapters:
      - file: ledger
      - file: leaderboard
      - file: checklist
  - caption: Your turn
    chapters:
      - file: own_model
      - file: compare
      - file: teachers
  - caption: Manual
    chapters:
      - file: manual/running
      - file: manual/auditing
      - file: manual/inputs
      - file: manual/comparing
      - file: manual/profiles
      - file: manual/data
      - file: manual/methods
      - file: manual/training
      - file: manual/concept_heads
      - file: manual/dictionaries
      - file: manual/extending
      - file: manual/paper
      - file: manual/structure
      - file: manual/results
      - file: manual/scaling
      - file: manual/speed
      - file: manual/publishing
      - file: manual/api
  - caption: Look it up
    chapters:
      - file: notation
      - file: glossary
      - file: bibliography
