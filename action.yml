name: cachedoctor preflight
description: Check that this runner can compile with torch and Triton, and run a job on a warm cache.

inputs:
  run:
    description: A Bash command to run afterwards, under `cachedoctor run`.
    default: ""
  store:
    description: A store for that command to pull from and push to.
    default: ""
  push:
    description: Whether that command may write to the store.
    default: "true"
  max-size:
    description: The size to prune the caches to after that command.
    default: ""
  paths:
    description: Caches to check, one a line. By default, those that the environment implies.
    default: ""
  python:
    description: The job's interpreter, version 3.10 or later.
    default: python
  source:
    description: A file or folder of Python source with Triton kernels to check.
    default: ""
  fix:
    description: Repair the caches first, as one that was restored to another path needs.
    default: "false"
  hook:
    description: Turn the hook on for the rest of the job.
    default: "false"
  require-gpu:
    description: Fail when no GPU is visible.
    default: "false"
  verify:
    description: Also launch each cached kernel.
    default: "false"
  min-fit:
    description: Fail if under this percentage of a cache matches the runner's versions and GPU.
    default: ""
  fail-on:
    description: The least severity that fails the step (error, warning or never).
    default: error

runs:
  using: composite
  steps:
    - shell: bash
      env:
        INPUT_RUN: ${{ inputs.run }}
        INPUT_STORE: ${{ inputs.store }}
        INPUT_PUSH: ${{ inputs.push }}
        INPUT_MAX_SIZE: ${{ inputs.max-size }}
        INPUT_PATHS: ${{ inputs.paths }}
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_SOURCE: ${{ inputs.source }}
        INPUT_FIX: ${{ inputs.fix }}
        INPUT_HOOK: ${{ inputs.hook }}
        INPUT_REQUIRE_GPU: ${{ inputs.require-gpu }}
        INPUT_VERIFY: ${{ inputs.verify }}
        INPUT_MIN_FIT: ${{ inputs.min-fit }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
      run: |
        # An environment of its own, so that the job's packages stay as they are.
        home="$RUNNER_TEMP/cachedoctor"
        "$INPUT_PYTHON" -m venv "$home"
        bin="$home/bin"
        [ -d "$bin" ] || bin="$home/Scripts"
        case "$INPUT_STORE" in s3:* | gs:* | az:*) extra="[cloud]" ;; *) extra="" ;; esac
        "$bin/python" -m pip install --quiet "$GITHUB_ACTION_PATH$extra"

        paths=()
        # `read` drops the spaces around a line.
        while read -r line; do
          [ -z "$line" ] || paths+=("$line")
        done <<< "${INPUT_PATHS//$'\r'/}"
        options=(--python "$INPUT_PYTHON" --fail-on "$INPUT_FAIL_ON" --format github)
        [ -z "$INPUT_SOURCE" ] || options+=(--source "$INPUT_SOURCE")
        [ -z "$INPUT_MIN_FIT" ] || options+=(--min-fit "$INPUT_MIN_FIT")
        [ "$INPUT_REQUIRE_GPU" != true ] || options+=(--require-gpu)
        [ "$INPUT_VERIFY" != true ] || options+=(--verify)

        if [ "$INPUT_HOOK" = true ]; then
          "$bin/cachedoctor" env --shell github >> "$GITHUB_ENV"
          eval "$("$bin/cachedoctor" env --shell sh)"
        fi
        if [ "$INPUT_FIX" = true ]; then
          "$bin/cachedoctor" fix --no-undo --missing-ok --fail-on never -- "${paths[@]}"
        fi
        "$bin/cachedoctor" preflight "${options[@]}" -- "${paths[@]}"

        if [ -n "$INPUT_RUN" ]; then
          options=(--python "$INPUT_PYTHON")
          [ -z "$INPUT_STORE" ] || options+=(--store "$INPUT_STORE")
          [ -z "$INPUT_MAX_SIZE" ] || options+=(--max-size "$INPUT_MAX_SIZE")
          [ "$INPUT_PUSH" = true ] || options+=(--no-push)
          exec "$bin/cachedoctor" run "${options[@]}" -- bash -eo pipefail -c "$INPUT_RUN"
        fi
