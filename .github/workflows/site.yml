name: Site

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: write # the branch gh-pages, from which Colab opens the notebooks
  pages: write
  id-token: write

concurrency:
  group: site

jobs:
  publish:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.base_url }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - id: pages
        uses: actions/configure-pages@v5
      - run: make site
        env:
          URL: ${{ steps.pages.outputs.base_url }}
          REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      - name: Put the site on the branch gh-pages, as its only commit
        run: |
          export GIT_INDEX_FILE="$RUNNER_TEMP/index"
          git --work-tree=site add --all --force
          commit=$(git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
              commit-tree "$(git write-tree)" -m "Publish $GITHUB_SHA")
          git push --force origin "$commit:refs/heads/gh-pages"
      - uses: actions/upload-pages-artifact@v4
        with:
          path: site
      - uses: actions/deploy-pages@v4
