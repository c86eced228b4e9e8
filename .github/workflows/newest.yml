name: Newest libraries
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install the newest releases, past the pins and the upper bounds
        run: |
          pip install --editable '.[dev,twin]'
          pip install --upgrade torch torchvision transformers peft accelerate bitsandbytes trl
      - run: pytest --numprocesses 2 --quiet
      - run: pytest --numprocesses 2 --quiet tests/cuda
        if: ${{ !cancelled() }}
