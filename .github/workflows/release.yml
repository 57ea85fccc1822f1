# A tag such as v0.1.0 builds the packages, tests them against the stand-in, and attaches them to a draft release.
# The aarch64 packages are untested on a GPU.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  packages:
    strategy:
      matrix:
        include:
          - {arch: x86_64, runner: ubuntu-24.04}
          - {arch: aarch64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Check the tag against the version
        id: version
        run: |
          version=$(cargo metadata --no-deps --format-version 1 | jq -r '.packages[0].version')
          test "$GITHUB_REF_TYPE" != tag || test "$GITHUB_REF_NAME" = "v$version"
          echo "version=$version" >>"$GITHUB_OUTPUT"
      - run: pip install --upgrade pip && pip install --group dev --group package
      - run: packaging/build dist
      - run: CUPTI_OTEL_TEST_DIST=dist pytest packaging
      - name: Build the image, and run it as the init container does
        env:
          IMAGE: cupti-otel:${{ steps.version.outputs.version }}
          FILE: dist/cupti-otel-${{ steps.version.outputs.version }}-${{ matrix.arch }}-image.tar.gz
        run: |
          docker build --tag "$IMAGE" .
          docker run --rm --read-only --user 54321 --cap-drop ALL --tmpfs /mnt:mode=777 "$IMAGE" install /mnt
          docker save "$IMAGE" | gzip >"$FILE"
      - name: Pack the sources
        if: matrix.arch == 'x86_64'
        run: maturin sdist --out dist && cargo package --locked && cp target/package/*.crate dist/
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist/

  draft:
    if: github.ref_type == 'tag'
    needs: packages
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- cupti* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --notes "The aarch64 packages are untested on a GPU." cupti* SHA256SUMS
