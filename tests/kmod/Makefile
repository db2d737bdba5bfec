OUT ?= ../../target/kmod-tests
CFLAGS ?= -O1 -g
OBJECTS := $(patsubst %.c,$(OUT)/%.o,$(wildcard *.c))

$(OUT)/kmod-tests: $(OBJECTS)
	$(CC) -o $@ $^ -pthread -libverbs

$(OUT)/%.o: %.c $(wildcard *.h) ../../uapi/linux/pinfold.h
	@mkdir -p $(OUT)
	$(CC) $(CFLAGS) -D_GNU_SOURCE -Wall -Wextra -Werror -I../../uapi -c -o $@ $<
