/* mmap(MAP_FIXED) past libc, as runtimes with their own system calls make it. MPI's hooks miss it. */
#include <sys/mman.h>
#include <sys/syscall.h>

static inline void *raw_mmap_fixed(void *addr, size_t len)
{
	const long protection = PROT_READ | PROT_WRITE, kind = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
#if defined(__x86_64__)
	long result = SYS_mmap;

	__asm__ volatile("mov %[kind], %%r10; mov $-1, %%r8; xor %%r9d, %%r9d; syscall"
			 : "+a"(result)
			 : "D"(addr), "S"(len), "d"(protection), [kind] "r"(kind)
			 : "rcx", "r8", "r9", "r10", "r11", "memory", "cc");
#elif defined(__aarch64__)
	register long result __asm__("x0") = (long)addr;

	__asm__ volatile("mov x1, %1; mov x2, %2; mov x3, %3; mov x4, -1; mov x5, 0; mov x8, %4; svc 0"
			 : "+r"(result)
			 : "r"(len), "r"(protection), "r"(kind), "i"(SYS_mmap)
			 : "x1", "x2", "x3", "x4", "x5", "x8", "memory");
#else
#error "Add this architecture's system call: the hooks of MPI libraries patch libc's syscall()."
#endif
	return (void *)result;
}
