# Builds the programs into $(OUT), on the libpinfold.so in $(LIB). Both are absolute paths.
OUT ?= $(LIB)/harm
CFLAGS := -std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Wno-unused-parameter \
	-Wno-missing-field-initializers -Werror -pthread -I../../uapi
# Cargo's search path may lead to an older copy of the library, so the one named here comes first.
LDLIBS := -rdynamic -L$(LIB) -Wl,--disable-new-dtags,-rpath,$(LIB) -lpinfold -luring -libverbs -ldl
SHARED := rig.c device.c Makefile ../c/check.h $(wildcard *.h ../../uapi/pinfold/*.h)

# Another test may be running the last one.
link = mkdir -p $(OUT) && $(CC) $(CFLAGS) -o $@.$$$$ $(filter %.c,$^) $(1) && mv $@.$$$$ $@

.PHONY: all
all: $(addprefix $(OUT)/,cases differential plugin.so blank)

$(OUT)/cases: $(wildcard cases/*) $(SHARED)
	$(call link,$(LDLIBS))
$(OUT)/differential: $(wildcard differential/*) $(SHARED)
	$(call link,$(LDLIBS))
$(OUT)/plugin.so: plugin.c rig.h Makefile
	$(call link,-shared -fPIC)
$(OUT)/blank:
	mkdir -p $(OUT) && truncate -s 128M $@
$(OUT)/costs: $(wildcard ../../benches/costs/*) $(SHARED)
	$(call link,-O2 -I. $(LDLIBS))
