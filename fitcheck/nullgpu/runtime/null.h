/* A CUDA runtime with no GPU behind it. Memory is address space that is never touched, and kernels do nothing.

   Only entry points that give something back are written here. entry_points.py generates the others.
   The types are declared as far as the calling convention needs: an enum is an int, and a handle is a pointer. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT_OF(array) (sizeof(array) / sizeof(array)[0])

/* CUDA's status codes. The runtime and the driver agree on these. */
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_FOUND = 500, NOT_SUPPORTED = 801 };

/* CUDA writes a version as 1000 * major + 10 * minor. No build of torch asks for a newer driver than this. */
#define DRIVER_VERSION 13090
#define MOST_DEVICES 1024

/* card.c */
struct card {
    char name[256];
    int major, minor, multiprocessors, count;
    size_t capacity, context;
    bool unlimited; /* Requests past the capacity succeed, which shows what a job that does not fit would need. */
};
extern struct card card;
extern __thread int current_device;
int attribute_of(int attribute, int device);
bool is_device(int device);

/* memory.c */
size_t free_bytes(int device);

/* status.c */
int fail(int status);
int null_missing(const char *name, int status);
void null_doubt(const char *what);

/* Callers only compare handles, so each is some memory of its own. */
static inline int new_handle(void **handle) {
    *handle = calloc(1, sizeof(void *));
    return SUCCESS;
}

static inline int answer(int *out, int value) {
    *out = value;
    return SUCCESS;
}
