# A GitHub Actions workflow for a repository that holds a model and an nbuild.toml.
# Copy it to .github/workflows/, and set the variable NBUILD_URL to nbuild's git URL.
name: Verify the model
on: [push, pull_request]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Cache the target's C library
        uses: actions/cache@v5
        with:
          path: ~/.cache/zig
          key: zig-${{ vars.NBUILD_URL }}
      - name: Install
        env:
          NBUILD_URL: ${{ vars.NBUILD_URL }}
        run: |
          sudo apt-get update && sudo apt-get install -y qemu-user
          pip install "git+$NBUILD_URL"
      - name: Build and verify
        run: |
          nbuild build -o out
          nbuild verify out --junit results.xml
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: bundle
          # The samples may be private, and everyone who can read the repository gets the artifact.
          path: |
            out
            !out/model/samples.npz
            results.xml
