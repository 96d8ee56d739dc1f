# Checks of the native code. The qemu targets need Debian's qemu-user and g++-aarch64-linux-gnu.
CASES ?= 500
MUTANTS ?= 40
AVX2 := -mavx2 -mfma -mf16c
FLAGS_long := -O2 -march=native
FLAGS_asan := -Og -g1 -march=native -fsanitize=address,undefined -fno-sanitize-recover=all
FLAGS_tsan := -Og -g1 -march=native -fsanitize=thread
FLAGS_wide := -Og -DJAXRNN_EMULATE_AVX512
FLAGS_avx2 := -O2 $(AVX2)
FLAGS_avx512 := -O2 -static $(AVX2) -mavx512f -mavx512bw -mavx512dq -mavx512vl
FLAGS_baseline := -O2
FLAGS_aarch64 := -O2 -static
UNITS := operations product loops decode row_conv fuzz

# The stem is a build's name, or the name and a unit, as in asan/loops.
BUILD = $(firstword $(subst /, ,$*))
COMPILE = $(if $(filter aarch64,$(BUILD)),aarch64-linux-gnu-g++,$(CXX)) \
	-std=c++17 -pthread -ffp-contract=fast -Wno-psabi $(FLAGS_$(BUILD))

.PHONY: fuzz asan tsan wide avx512 emulated endurance

build/calls.bin: tests/native/record_calls.py $(shell find jaxrnn -name '*.py') .venv/test.installed
	mkdir -p build
	$(BIN)/python -m tests.native.record_calls $@

# With their bundles kept on the stack for these checks, the operations take minutes to compile.
build/native/asan/operations.o: FLAGS_asan += -O1 -fno-sanitize-address-use-after-scope \
	--param asan-stack=0 -fno-sanitize=null,alignment,object-size,pointer-overflow,bounds

build/native/%/fuzz.o: tests/native/fuzz.cc tests/native/calls.h build/calls.bin $(NATIVE)
	mkdir -p $(@D)
	$(COMPILE) -DRECORDINGS='"build/calls.bin"' -c $< -o $@

build/native/%.o: $(NATIVE)
	mkdir -p $(@D)
	$(COMPILE) -c jaxrnn/backends/cpu/$(*F).cc -o $@

build/fuzz-%: $(foreach unit,$(UNITS),build/native/%/$(unit).o)
	$(COMPILE) $^ -o $@

fuzz: build/fuzz-long
	$< 100000 $(MUTANTS)

asan wide: %: build/fuzz-%
	$< $(CASES) $(MUTANTS)

# No mutants: a program without its meetings races on its own registers.
tsan: build/fuzz-tsan
	$< $(CASES) 0

avx512: build/fuzz-avx512
	tests/native/bochs $< "$(CASES) 0"

# Haswell has no AVX-512, and Nehalem no AVX at all.
emulated: build/fuzz-avx2 build/fuzz-baseline build/fuzz-aarch64
	qemu-x86_64 -cpu Haswell build/fuzz-avx2 200 0
	qemu-x86_64 -cpu Nehalem build/fuzz-baseline 200 0
	qemu-aarch64 build/fuzz-aarch64 200 0

endurance: .venv/test.installed
	mkdir -p build
	$(CXX) -std=c++17 -ffp-contract=fast $(FLAGS_long) tests/native/functions.cc -o build/functions
	build/functions
	$(BIN)/pytest tests/native/endurance.py
