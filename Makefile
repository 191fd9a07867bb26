# The front door. Meson does the building, and each target first installs what it lacks.

PORT ?= 3260
PREFIX ?= /usr/local
# A compiler that we have never met may warn of anything, so only tests and CI stop at a warning.
WERROR ?= false

.PHONY: all run test lint lab portability bench fuzz coverage soak install deb rpm clean distclean

all: build/build.ninja
	ninja -C build

run: all
	@scripts/demo $(PORT)

test:
	@scripts/install-packages build test
	@tests/run

lint:
	@scripts/install-packages build test lint
	@scripts/lint

lab:
	@scripts/install-packages build test lab
	@tests/lab/run

portability:
	@scripts/install-packages build test rpm portability
	@tests/portability/run

bench: all
	@scripts/install-packages test lab bench
	@bench/run

fuzz:
	@scripts/install-packages build test fuzz
	@tests/fuzz/run

coverage:
	@scripts/install-packages build test coverage
	@scripts/coverage

soak: all build/asan/build.ninja
	ninja -C build/asan --quiet interop-programs
	@tests/interop/soak

install: build/build.ninja
	meson configure build --prefix "$$(realpath -m "$(PREFIX)")" --libdir lib
	meson install -C build
	@[ -n "$(DESTDIR)" ] || [ "$$(id -u)" != 0 ] || case "$(PREFIX)" in /usr*) ldconfig ;; esac

deb: build/build.ninja
	@scripts/install-packages deb
	meson configure build --prefix /usr --libdir "lib/$$(dpkg-architecture -q DEB_HOST_MULTIARCH)"
	ninja -C build
	packaging/build-deb

rpm:
	@scripts/install-packages build rpm
	packaging/build-rpm

clean:
	rm -rf build

distclean: clean
	rm -rf .cache

build/build.ninja:
	@scripts/install-packages build
	meson setup build -Dwerror=$(WERROR)

build/asan/build.ninja: SANITISERS = address,undefined
build/tsan/build.ninja: SANITISERS = thread
build/asan/build.ninja build/tsan/build.ninja:
	@scripts/install-packages build test
	meson setup $(@D) -Dtests=true -Dwerror=true -Doptimization=1 -Db_sanitize=$(SANITISERS) \
		>/dev/null

# For long runs of the simulator: tests, with the optimiser and no sanitiser.
build/simulator/build.ninja:
	@scripts/install-packages build test
	meson setup $(@D) -Dtests=true -Dwerror=true >/dev/null

build/coverage/build.ninja:
	meson setup $(@D) -Dtests=true -Doptimization=0 -Db_coverage=true \
		-Dc_args=-fprofile-update=atomic >/dev/null

FUZZ_FLAGS = -fsanitize=fuzzer-no-link -ftrivial-auto-var-init=pattern
build/fuzz/build.ninja:
	CC=clang meson setup $(@D) -Dtests=true -Doptimization=1 -Db_sanitize=address,undefined \
		-Db_lundef=false -Dc_args='$(FUZZ_FLAGS)' >/dev/null
