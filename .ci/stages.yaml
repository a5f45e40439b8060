# Every test must belong to a stage. A stage has those with all the markers in `with` and none in
# `without`, and runs them with `make test` unless it has a `command`.
#
# hardware: CPU, or a GPU type; `gpus` says how many. when: pre-merge or post-merge.
# `--skip-test` keeps only the stages with `builds`. `programs` names each with its Debian package.

- name: Lint
  hardware: CPU
  when: pre-merge
  command: make lint

- name: Package
  hardware: CPU
  when: pre-merge
  builds: true
  command: make package

- name: CPU
  hardware: CPU
  when: pre-merge
  tests: {without: [slow, gpu, ray, emulated, lm_eval]}
  programs: {chromium: chromium}

- name: H100_PCIe
  hardware: H100_PCIe
  when: pre-merge
  tests: &one-gpu {with: [torch], without: [ray]}
  command: &with-flashinfer make .venv/.flashinfer test

- name: 2xH100_PCIe
  hardware: H100_PCIe
  gpus: 2
  when: pre-merge
  tests: &two-gpus {with: [gpu, ray]}
  command: &isolated make test WRAPPER=tests/isolated.sh
  programs: &ip {ip: iproute2}

- name: CPU-Slow
  hardware: CPU
  when: post-merge
  tests: {with: [slow], without: [torch]}

- name: Interpreter
  hardware: CPU
  when: post-merge
  tests: {with: [slow, torch]}

- name: Ray
  hardware: CPU
  when: post-merge
  tests: {with: [ray], without: [gpu]}
  command: make test WRAPPER=tests/isolated.sh WORKERS=0
  programs: *ip

- name: Sanitizers
  hardware: CPU
  when: post-merge
  command: make sanitize

- name: Emulators
  hardware: CPU
  when: post-merge
  tests: {with: [emulated]}
  command: make test WORKERS=0  # They share their builds.
  programs: {clang++: clang, qemu-aarch64: qemu-user, aarch64-linux-gnu-g++: g++-aarch64-linux-gnu}

- name: LM-Eval
  hardware: CPU
  when: post-merge
  tests: {with: [lm_eval]}

- name: Soak
  hardware: CPU
  when: post-merge
  command: make soak

- name: L40S
  hardware: L40S
  when: post-merge
  tests: *one-gpu
  command: *with-flashinfer

- name: A30
  hardware: A30
  when: post-merge
  tests: *one-gpu
  command: *with-flashinfer

- name: 2xL40S
  hardware: L40S
  gpus: 2
  when: post-merge
  tests: *two-gpus
  command: *isolated
  programs: *ip
