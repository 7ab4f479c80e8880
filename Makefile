# `make` writes out/xoar.iso and out/bin/xoar. docs/contributing.md describes the other targets.

NANOS_PROGRAMS := bootstrapper pciback builder mover inspector xenstore-logic-vm xenstore-state-vm console-vm hello
LINUX_PROGRAMS := netback nic blkback qemu-vm toolstack xoar xoar-host
# The programs of a host image and of private applications, as out/parts/bin names them.
SERVICE_PROGRAMS := bootstrapper pciback builder mover inspector xenstore-logic xenstore-state console \
	netback nic blkback qemu toolstack gate key-agent xoar-host
PREFIX ?= /usr/local
FLEET_BUILD := cargo build --locked --release --package xoar-fleet

# Each step uses every core by itself.
.NOTPARALLEL:
.PHONY: all iso smp drivers install deb test-deb packages parts xen linux firmware microcode nanos linux-programs guest test-parts \
	demo lint host-tests system-tests test soak soak-parts fuzz bench tcb abi clean
.PHONY: fleet fleet-deb fleet-demo fleet-bench

all: drivers iso

iso: parts
	out/bin/xoar image configs/hosts/public-cloud -o out/xoar.iso

# The drivers of server hardware take long to compile, so the tests do without them.
drivers: linux smp
	@scripts/build-linux.sh drivers
	@scripts/build-linux.sh smp drivers

# So does a second kernel, which only driver VMs with several vCPUs run.
smp: packages
	@scripts/build-linux.sh smp

# Only copies, so that it can run as root.
install:
	@test -f out/xoar.iso -a -d out/parts/linux/all-modules || { echo "error: run make first" >&2; exit 1; }
	packaging/install.sh "$(DESTDIR)$(PREFIX)" $(SERVICE_PROGRAMS)

deb: drivers test-deb

# The package, with whichever drivers have been built.
test-deb: parts
	packaging/deb.sh $(SERVICE_PROGRAMS)

packages:
	@scripts/packages.sh

parts: xen linux firmware microcode nanos linux-programs guest

xen linux firmware microcode: packages
	@scripts/build-$@.sh

# The Gate and the SSH agent are built apart, so that no other program gets their libraries' features.
nanos: packages
	@scripts/build-rust.sh nanos $(NANOS_PROGRAMS)
	@scripts/build-rust.sh nanos gate
	@scripts/build-rust.sh nanos key-agent

linux-programs: packages
	@scripts/build-rust.sh linux $(LINUX_PROGRAMS)
	@install -D out/parts/bin/xoar out/bin/xoar

guest: linux-programs
	@tests/guest/build.sh
	@tests/guest-ssh/build.sh

# Probes and test builds, which only the hosts in tests/hosts name.
test-parts: parts
	@scripts/build-xen.sh --intel-lab
	@tests/emulator/build.sh
	@scripts/build-rust.sh nanos xenstore-probes rollback-probe privilege-probe ending-probe random-probe \
		toolstack-probe private-probe
	@scripts/build-rust.sh linux driver-vm-probes disk-probes saboteur site-probe lying-host
	@tests/xenstored/build.sh
	@tests/system/tests/network/fetch-prometheus.sh
	@tests/guest/build-debian.sh
	@tests/bench/guest/build.sh
	@tests/system/tests/operator/build-image.sh

demo: iso
	@scripts/demo.sh

# The controller for Kubernetes. It is built by itself, so that no host gets its libraries' features.
fleet: packages
	$(FLEET_BUILD)
	@install -D target/release/xoar-fleet out/bin/xoar-fleet

fleet-deb: fleet
	packaging/fleet-deb.sh

fleet-demo: parts fleet
	@scripts/fleet-demo.sh

fleet-bench: packages
	$(FLEET_BUILD) --example scale
	@target/release/examples/scale $(HOSTS)

lint: xen
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	git ls-files -z '*.sh' .ci/run tests/guest/root/bin | xargs -0 shellcheck --external-sources
	scripts/generate-abi.sh out/parts/xen/public | diff -u lib/xen-abi/src/sys.rs -

host-tests: parts
	@scripts/host-tests.sh

# The tests only unpack the package, so it need not be small.
system-tests soak: export DPKG_DEB_COMPRESSOR_LEVEL = 1
system-tests: iso test-deb test-parts
	@scripts/system-tests.sh

test: lint host-tests system-tests

soak: drivers iso test-deb test-parts soak-parts fleet
	@scripts/soak.sh $(PARTS)

# What only the slow tests need.
soak-parts: packages
	@tests/system/tests/cloud/build-image.sh
	@tests/system/tests/moves/fetch-symbols.sh

fuzz:
	@scripts/fuzz.sh $(TARGETS)

bench: iso smp test-parts
	@tests/bench/run.sh $(TOPICS)

tcb: xen
	@scripts/tcb.sh

abi: xen
	scripts/generate-abi.sh out/parts/xen/public >lib/xen-abi/src/sys.rs

clean:
	rm -rf out target
