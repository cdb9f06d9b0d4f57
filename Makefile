# PROFILE=release builds the optimised programs. The default builds faster, and gives the same verdicts.
PROFILE ?= dev
BIN := target/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
LEVER := $(BIN)/lever
NEXTEST := cargo nextest run --locked
SCRIPTS := .ci/run scripts/*.sh $(shell find src -name "*.sh") conformance/*.sh conformance/hosts/* conformance/claude/*.sh conformance/vm/*/*.sh examples/team/workspace/image/*.sh conformance/peers/run conformance/compare/run conformance/compare/*.sh fuzz/run

HOSTS := restricted orbstack mac arm64 kvm
# The commit that test-upgrade upgrades from, and that bench compares with.
FIRST_RELEASE := 33744d5
BACKEND ?= qemu
ACCEL ?= auto
OUT ?= target/nightly
LINUX_AGENT ?=
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
ARCHIVE := lever-$(VERSION)-$(shell uname -s | tr A-Z a-z)-$(shell uname -m)

export PATH := $(PATH):$(CURDIR)/target/tools/bin:/usr/sbin:/sbin
ifeq ($(shell uname),Linux)
test bench nightly: export LEVER_REQUIRE_SEAL := 1
test-%: export LEVER_REQUIRE_SEAL := 1
endif
test-%: export XDG_DATA_HOME := $(CURDIR)/target/history

.PHONY: $(shell sed -n 's/^\([a-z][a-z0-9-]*\):.*/\1/p' Makefile)
.DEFAULT_GOAL := help

acceptance: image ## Install what is needed, build, and measure every guarantee. ARGS adds flags
	$(LEVER) acceptance $(ARGS)

image: build ## On Linux, build the guest image, with sudo if nothing else works
ifeq ($(shell uname),Linux)
	@LEVER=$(LEVER) scripts/setup.sh apparmor
	@$(LEVER) image build --only guest --sudo >/dev/null
endif

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "%-20s %s\n", $$1, $$2 }'

setup: ## Install what running and testing need
	@scripts/setup.sh run test

build: ## Build the three programs
	@scripts/setup.sh run
	cargo build --locked --profile $(PROFILE)
	$(if $(LINUX_AGENT),cp "$(LINUX_AGENT)" $(BIN)/lever-agent-linux)

lint: setup ## rustfmt, clippy, cargo check (fuzz/ too), cargo deny and shellcheck
	@scripts/setup.sh lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo check --locked
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo check --locked --examples --manifest-path fuzz/Cargo.toml
	cargo deny --locked check licenses bans sources
	shellcheck $(SCRIPTS)

lint-macos: ## clippy for a Mac, from Linux
	scripts/cross.sh aarch64-apple-darwin clippy --all-targets -- -D warnings

test: setup image ## The quick tests, the gate and the command's tests on real VMs
	$(NEXTEST)

test-quick: setup ## The tests that need no VM
	$(NEXTEST) -E 'not (binary(vm) | binary(scenarios))'

test-default: build ## Every guarantee on qemu, as a plain `lever acceptance` measures it
	$(LEVER) acceptance

test-all: build ## Every scenario on qemu, in each posture
	$(LEVER) acceptance --all

test-self: build ## The gate's self-test. ARGS=--all for every sabotage
	$(LEVER) acceptance --self-test $(or $(ARGS),--quick)

test-mutants: setup image ## Weaken the source, and require that a scenario fails. Takes ONLY=TEXT, ALONE=1 and ALL=1
	MUTANTS_ALONE=$(ALONE) MUTANTS_ALL=$(ALL) $(NEXTEST) --test mutants --run-ignored all --test-threads 1 $(ONLY)

test-apikey-e2e: build ## The scenarios of the LLM proxy
	$(LEVER) acceptance --only 'llm-*'

test-lima-gate: build ## The gate on real Lima
	@scripts/setup.sh lima
	scripts/as-user.sh $(LEVER) acceptance --backend lima $(or $(ARGS),--quick)

test-lima-e2e: ## Every scenario on real Lima
	$(MAKE) test-lima-gate ARGS='--all $(ARGS)'

test-orbstack: setup ## The OrbStack backend, through a stand-in
	$(NEXTEST) --run-ignored all -E 'binary(vm) & test(orbstack::)'

test-host: image ## Rehearse on HOST: kvm, restricted, mac, orbstack or arm64. SCOPE=gate stops after the gate
	@scripts/setup.sh hosts $(if $(filter mac,$(HOST)),lima) $(if $(filter arm64,$(HOST)),arm64)
ifeq ($(HOST),arm64)
	scripts/cross.sh aarch64-unknown-linux-gnu build
	PROGRAMS=$(CURDIR)/target/foreign/aarch64-unknown-linux-gnu/debug conformance/hosts/run arm64
else
	conformance/hosts/run $(HOST)
endif

test-orbstack-gate: ## The gate through OrbStack's stand-in, on a host like a Mac
	$(MAKE) test-host HOST=orbstack SCOPE=gate

test-hosts: ## Rehearse on all five hosts
	for host in $(HOSTS); do $(MAKE) test-host HOST=$$host || failed="$$failed $$host"; done; \
	[ -z "$$failed" ] || { echo "These failed:$$failed" >&2; exit 1; }

test-up: setup image ## `lever up` on the example, to its result
	$(NEXTEST) --run-ignored only -E 'binary(vm) & test(agents::the_example)'

test-recovery: setup ## A killed VM, a damaged cache, and Ctrl-C while the cache is filled
	$(NEXTEST) --run-ignored only -E 'binary(vm) & test(/^(endings|cache)::/)'

test-daily: setup image ## Everyday commands on one instance, its shared tree, and users' scenarios that misbehave
	$(NEXTEST) --run-ignored only -E 'binary(vm) & test(/^(daily|share|runner|policy)::/)'

test-upgrade: setup image ## Instances that the first release made, running and stopped, are taken over
	LEVER_RELEASED=$$(scripts/build-release.sh $(FIRST_RELEASE)) && export LEVER_RELEASED && \
		$(NEXTEST) --run-ignored only -E 'binary(vm) & test(upgrade::)'

test-agents: setup image ## The example, a session in tmux, kill -9 during `up`, and two instances
	@scripts/setup.sh extra
	$(NEXTEST) --run-ignored only -E 'binary(vm) & (test(agents::) | test(verify::)) & not test(claude::)'

test-claude: setup image ## The real Claude Code as a manager, against a scripted model. Needs Node 20
	@scripts/setup.sh extra
	cd conformance/claude && npm ci --no-audit --no-fund
	$(NEXTEST) --run-ignored only --no-capture -E 'binary(vm) & test(agents::claude::)'

ready-image: image
	@scripts/setup.sh user extra
	@$(LEVER) image build --only ready --sudo >/dev/null

test-run: setup ready-image ## `lever run` from start to finish as an ordinary user, with a shell agent
	$(NEXTEST) --run-ignored only -E 'binary(vm) & test(run::story::with_a_shell)'

test-run-all: setup ready-image ## The same with the real Claude Code, then kill -9, two jails at once and the agents' keys
	$(NEXTEST) --run-ignored only -E 'binary(vm) & test(/^run::/)'

test-broker: setup ## The broker under load, under kill -9, and with the official SDKs
	@scripts/setup.sh extra
	$(NEXTEST) --run-ignored only -E 'binary(broker) & test(load::)'
	conformance/peers/run

test-network: setup image ## The network process under load, and real clients in an open and a closed jail
	@scripts/setup.sh extra
	$(NEXTEST) --run-ignored only -E '(binary(network) & test(load::)) | (binary(vm) & test(/^network::/))'

test-repeat: build ## Twenty default runs in a row, five of them under load, and two at once
	conformance/repeat.sh $(LEVER)

test-install: setup ## The three ways to install, as root and as an ordinary user
	conformance/install.sh

compare: ready-image ## Measure other sandboxes and `lever run`, into golden/comparison and docs/comparison.md. Takes ONLY=NAMES
	@scripts/setup.sh lima compare
	conformance/compare/run $(BIN) golden/comparison $(ONLY)
	LEVER=$(LEVER) scripts/comparison.sh

fuzz: ## Fuzz each parser for ten minutes
	fuzz/run

bench: setup build ## The runner against the first release and a cold boot, the network against QEMU's, the tree against a disk, `lever run` against a cold boot, the broker and the egress proxy against nginx, and the matrix at two sizes
	@scripts/setup.sh extra
	cargo build --locked --release
	released=$$(scripts/build-release.sh $(FIRST_RELEASE)) && bench/runner.py $(LEVER) "$$released/lever" && \
		bench/network.py target/release/lever "$$released/lever"
	bench/tree.py $(LEVER)
	bench/run.py $(LEVER)
	cargo bench --locked --bench broker
	bench/egress.py target/release/lever
	bench/matrix.py $(LEVER)

nightly: build ## Every scenario against golden/, then every sabotage. Takes BACKEND, ACCEL and OUT
	scripts/nightly.sh $(LEVER) $(BACKEND) $(ACCEL) $(OUT)

agent-linux: ## Build target/linux/lever-agent, for a Mac's release archive
	scripts/agent-linux.sh

dist: ## A release archive in target/dist. On a Mac it needs LINUX_AGENT
	@[ "$$(uname)" = Linux ] || [ -f "$(LINUX_AGENT)" ] || { echo "Set LINUX_AGENT; see: make agent-linux" >&2; exit 2; }
	cargo build --locked --release
	rm -rf target/dist/$(ARCHIVE) && mkdir -p target/dist/$(ARCHIVE)
	cp -R $(addprefix target/release/,lever lever-agent lever-tool-db) README.md LICENSE docs target/dist/$(ARCHIVE)
	$(if $(LINUX_AGENT),cp "$(LINUX_AGENT)" target/dist/$(ARCHIVE)/lever-agent-linux)
	tar -C target/dist -czf target/dist/$(ARCHIVE).tar.gz $(ARCHIVE)
