# Checks of the native code. The qemu targets need Debian's qemu-user and g++-aarch64-linux-gnu.
CASES ?= 1000
AVX2 := -mavx2 -mfma -mf16c
FLAGS_long := -O2 -march=native
FLAGS_asan := -O1 -g1 -march=native -fsanitize=address,undefined -fno-sanitize-recover=all
FLAGS_tsan := -O1 -g1 -march=native -fsanitize=thread
FLAGS_wide := -O1 -DJAXRNN_EMULATE_AVX512
FLAGS_avx2 := -O2 $(AVX2)
FLAGS_avx512 := -O2 -static $(AVX2) -mavx512f -mavx512bw -mavx512dq -mavx512vl
FLAGS_baseline := -O2
FLAGS_aarch64 := -O2 -static

.PHONY: fuzz asan tsan wide avx512 emulated endurance

build/fuzz-aarch64: CXX := aarch64-linux-gnu-g++
build/fuzz-%: tests/native/fuzz.cc tests/native/oracle.h $(NATIVE)
	mkdir -p build
	$(CXX) -std=c++17 -pthread -ffp-contract=fast -fcx-limited-range -Wno-psabi $(FLAGS_$*) $< -o $@

fuzz: build/fuzz-long
	$< 100000

asan tsan wide: %: build/fuzz-%
	$< $(CASES)

avx512: build/fuzz-avx512
	tests/native/bochs $< $(CASES)

# Haswell has no AVX-512, and Nehalem no AVX at all.
emulated: build/fuzz-avx2 build/fuzz-baseline build/fuzz-aarch64
	qemu-x86_64 -cpu Haswell build/fuzz-avx2 200
	qemu-x86_64 -cpu Nehalem build/fuzz-baseline 200
	qemu-aarch64 build/fuzz-aarch64 200

endurance: .venv/test.installed
	mkdir -p build
	$(CXX) -std=c++17 -ffp-contract=fast $(FLAGS_long) tests/native/activations.cc -o build/activations
	build/activations
	$(BIN)/pytest tests/native/endurance.py
