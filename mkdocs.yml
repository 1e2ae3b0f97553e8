site_name: pdjax
strict: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Distil: [distilling.md, robustness.md, shrinking.md, students.md, exporting.md, datasets.md]
  - Teachers: [teachers.md, graphs.md, python-teachers.md, training.md]
  - Tasks: [environments.md, robots.md]
  - Several agents: [teams.md, teaching.md, opponents.md]
  - At scale: [accelerators.md, sweeps.md, long-jobs.md]
  - Reference: [api.md, extending.md, benchmarks.md]
