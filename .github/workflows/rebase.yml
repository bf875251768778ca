name: rebase

# Fails once a new vLLM release conflicts with the newest series, or a link is dead.
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  rebase:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint requirements/dev.txt .
      - name: Carry the series to the newest release
        shell: bash
        run: |
          echo '```' >> "$GITHUB_STEP_SUMMARY"
          stagewise rebase --onto latest | tee -a "$GITHUB_STEP_SUMMARY"

  links:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - name: Follow the links to other sites
        shell: bash
        run: |
          git grep -ohE 'https://github\.com/[A-Za-z0-9/_.-]+[A-Za-z0-9]' '*.md' 'patches/*/*.patch' | sort -u |
            xargs -n 1 curl --fail --location --retry 5 --silent --output /dev/null \
              --write-out '%{http_code} %{url}\n'
