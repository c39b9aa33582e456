.DEFAULT_GOAL := help
.PHONY: help prerequisites build dist demo test test-install test-docker lint bench openapi

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

prerequisites:
	@scripts/prerequisites.sh

build: prerequisites ## Build the debug binary, first installing missing system packages
	cargo build --locked

dist: ## Build a Debian package of a release build, in target/dist
	@scripts/dist.sh

demo: build ## Run the word count example on a temporary cluster
	@scripts/demo.sh

test: prerequisites ## Run the tests
	cargo test --locked

test-install: build ## Test each way of installing, and the client-only build
	@scripts/test-install.sh

test-docker: ## Test the Dockerfile and the Compose cluster; FROM_SOURCE=1 compiles in Docker
	@scripts/test-docker.sh

lint: prerequisites ## Run rustfmt, clippy, ruff and mypy
	@scripts/lint.sh

bench: prerequisites ## Run the benchmark on a release build; ARGS=... gives it flags
	cargo build --locked --release -p creel -p creel-bench
	release="$$(bash -c '. scripts/lib.sh && target_dir')/release" && \
		"$$release/creel-bench" --creel "$$release/creel" $(ARGS)

openapi: prerequisites ## Write the OpenAPI file again, from the code
	UPDATE_OPENAPI=1 cargo test --locked --test integration openapi
