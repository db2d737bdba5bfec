/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Generated from src/capi by tools/header. */
/* The library's version and its log. See pinfold.h for the conventions. */

#ifndef PINFOLD_LIBRARY_H
#define PINFOLD_LIBRARY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** This header's release. */
#define PINFOLD_VERSION_MAJOR 0

#define PINFOLD_VERSION_MINOR 1

#define PINFOLD_VERSION_PATCH 0

/** This header's release as one number, which `#if` can compare: 1.2.3 is 1002003. */
#define PINFOLD_VERSION (((PINFOLD_VERSION_MAJOR * 1000000) + (PINFOLD_VERSION_MINOR * 1000)) + PINFOLD_VERSION_PATCH)

/** The `PINFOLD_VERSION` of the library that is running. */
uint32_t pinfold_version(void);

/** The running library's release as text, such as "1.2.3". The string lasts for ever. */
const char *pinfold_version_string(void);

/** A failure that no call could report. */
#define PINFOLD_LOG_ERROR 1

/** Something that the user should put right, such as an unknown `PINFOLD_*` variable. */
#define PINFOLD_LOG_WARN 2

/** A slower way was taken, and why. */
#define PINFOLD_LOG_INFO 3

/** Detail, including the text of every error that a call gives. */
#define PINFOLD_LOG_DEBUG 4

/** Takes one message, which has no final newline and lasts for the call. */
typedef void (*pinfold_log_callback)(void *ctx, uint32_t level, const char *message);

/**
 * Sends `callback` the whole process's messages, from `PINFOLD_LOG_ERROR` to `level`, beside any
 * other library's callback. It runs on any thread, several at once, and must not call pinfold.
 * The caller keeps `ctx` until it removes the callback.
 */
int pinfold_log_add(uint32_t level, pinfold_log_callback callback, void *ctx);

/**
 * Undoes one `pinfold_log_add` of this callback and `ctx`, and waits until its calls have
 * returned. Gives -ENOENT if there was none.
 */
int pinfold_log_remove(pinfold_log_callback callback, void *ctx);

#ifdef __cplusplus
}
#endif

#endif /* PINFOLD_LIBRARY_H */
