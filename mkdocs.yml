# `make docs` builds this. scripts/docs_site.py adds the pages that are not in docs/.
site_name: coordinator
site_dir: build/docs
use_directory_urls: false
hooks: [scripts/docs_site.py]
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site fetches nothing from elsewhere.
  features: [content.code.copy, navigation.footer]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: black }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black }
extra:
  generator: false
extra_css: [site.css]

markdown_extensions:
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # Anchors as a git host makes them, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/docs_admin.py]
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_bases: false
            show_labels: false
            show_source: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Decide:
      - install.md
      - choosing.md
      - guarantees.md
      - gc-pauses.md
      - comparison.md
      - migrating.md
  - Write a service:
      - tasks.md
      - elections.md
      - frameworks.md
      - queue.md
      - testing.md
  - Protect writes:
      - fences.md
      - django.md
      - steps.md
      - other-fences.md
      - databases.md
  - Run commands:
      - commands.md
      - cron.md
  - Rehearse a failure:
      - service-drills.md
      - drills.md
      - containers.md
  - Set up a store:
      - stores.md
      - etcd.md
      - zookeeper.md
      - sql-stores.md
      - mysql.md
      - redis.md
  - Deploy:
      - deploying.md
      - ttl.md
      - fast-failover.md
      - monitoring.md
      - upgrading.md
  - Operate:
      - operating.md
      - recovering.md
      - dashboard.md
  - Reference:
      - cli.md
      - Python:
          - api.md
          - reference/coordinator.md
          - reference/fences.md
          - reference/queue.md
          - reference/admin.md
          - reference/testing.md
          - reference/integrations.md
          - reference/backend.md
      - benchmarks.md
      - glossary.md
  - Work on it:
      - architecture.md
      - backends.md
