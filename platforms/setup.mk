# Sets up a Python for Windows and one for ARM Linux in $(EMULATORS), on x86 Debian. Each step runs once.
EMULATORS ?= $(HOME)/.cache/fuseline-emulators
export EMULATORS
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

REQUIREMENTS := pyproject.toml constraints.txt platforms/setup.mk
# Fuseline is installed for its dependencies and its entry point. The launchers put `src` in front of it.
INSTALL_FOREIGN = $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --python-version 3.11 \
	--constraint constraints.txt --compile-bytecode . expecttest hypothesis nibabel onnxruntime pytest scipy

$(EMULATORS)/programs:
	mkdir -p $(EMULATORS)
	$(SUDO) apt-get update -qq
	$(SUDO) apt-get install -qq --no-install-recommends binutils mmdebstrap qemu-user wine wine64
	touch $@

$(EMULATORS)/windows/created: | $(EMULATORS)/programs
	micromamba create --quiet --yes --prefix $(@D) --platform win-64 --override-channels --channel conda-forge python=3.11
# Wine 8 lacks one function that safetensors and cbor2 import. It has the same under an older name.
	ld -m i386pep --shared -e 0 -o $(@D)/bcryptprimitives.dll platforms/random.def
	WINEPREFIX=$(EMULATORS)/wine WINEDEBUG=-all wine winecfg -v win10
	touch $@

$(EMULATORS)/windows/installed: $(REQUIREMENTS) $(EMULATORS)/windows/created | .venv/installed-dev
	$(INSTALL_FOREIGN) --python-platform x86_64-pc-windows-msvc --target $(@D)/Lib/site-packages
	touch $@

$(EMULATORS)/arm/created: | $(EMULATORS)/programs
	rm -rf $(@D)
	mmdebstrap --quiet --arch=arm64 --variant=extract --include=base-files,python3.11,libstdc++6,libgomp1 bookworm $(@D)
	touch $@

$(EMULATORS)/arm/installed: $(REQUIREMENTS) $(EMULATORS)/arm/created | .venv/installed-dev
	$(INSTALL_FOREIGN) --python-platform aarch64-manylinux_2_28 --target $(@D)/usr/local/lib/python3.11/dist-packages
	touch $@

# LLVM and PyTorch would otherwise read the x86 machine's. Like a virtual machine on an Apple M4, it lists sve2 and no sve.
$(EMULATORS)/arm/proc/cpuinfo: platforms/cpuinfo $(EMULATORS)/arm/created
	cp $< $@
