/* The cards that the runtime poses as: how many there are, and their properties. */
#include "null.h"

struct card card;
__thread int current_device;

void null_pose(const char *name, int major, int minor, int multiprocessors, int count, size_t capacity, size_t context,
               bool unlimited) {
    card = (struct card){"", major, minor, multiprocessors, count, capacity, context, unlimited};
    snprintf(card.name, sizeof card.name, "%s", name);
}

/* CUDA_VISIBLE_DEVICES ends at its first entry that is no device. */
static int visible_devices(void) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry) return card.count;
    int count = 0;
    while (entry && *entry && *entry != '-' && count < card.count) {
        count++;
        entry = strchr(entry, ',');
        if (entry) entry++;
    }
    return count;
}

bool is_device(int device) { return device >= 0 && device < card.count; }

/* From the table of compute capabilities in the CUDA programming guide. */
static struct limits { int capability, threads, blocks, shared_kib; } limits_of_multiprocessor(void) {
    static const struct limits table[] = {
        {60, 2048, 32, 64},  {70, 2048, 32, 96},  {75, 1024, 16, 64},  {80, 2048, 32, 164},
        {86, 1536, 16, 100}, {89, 1536, 24, 100}, {90, 2048, 32, 228}, {120, 1536, 24, 100},
    };
    size_t row = COUNT_OF(table) - 1;
    while (row > 0 && table[row].capability > 10 * card.major + card.minor) row--;
    return table[row];
}

/* The numbers are those of cudaDeviceAttr and CUdevice_attribute. Whatever is not listed is a feature that is off. */
int attribute_of(int attribute, int device) {
    struct limits limits = limits_of_multiprocessor();
    int kept_by_driver = card.major >= 8 ? KIB : 0;
    switch (attribute) {
    case 1: case 2: case 3: return 1024;              /* threads in a block, and along x and y */
    case 4: return 64;                                /* along z */
    case 5: case 11: return INT32_MAX;                /* blocks along x; a copy's pitch */
    case 6: case 7: return 65535;                     /* blocks along y and z */
    case 8: return 48 * KIB;                          /* shared memory of a block */
    case 9: case 12: case 82: return 64 * KIB;        /* constant memory; registers of a block, of a multiprocessor */
    case 10: return 32;                               /* threads in a warp */
    case 13: case 36: return 1500000;                 /* clocks in kHz: nominal, as no allocation depends on them */
    case 16: return card.multiprocessors;
    case 33: return 1 + device;                       /* PCI bus */
    case 37: return 256;                              /* bits of the memory bus: nominal */
    case 38: return 4 * MIB;                          /* L2 cache: nominal */
    case 39: return limits.threads;
    case 75: return card.major;
    case 76: return card.minor;
    case 81: return limits.shared_kib * KIB;
    case 97: return card.major < 7 ? (int)(48 * KIB) : (int)(limits.shared_kib * KIB) - kept_by_driver;
    case 106: return limits.blocks;
    case 111: return kept_by_driver;
    case 120: return card.major >= 9;                 /* clusters */
    case 19: case 31: case 41: case 78: return 1;     /* mapped host memory, concurrency, one address space, priority */
    case 83: case 89: case 95: case 102: return 1;    /* managed memory, cooperative launch, virtual memory */
    default: return 0;
    }
}

/* Where cudaDeviceProp keeps each attribute. CUDA 13 dropped some fields, which moved the later ones. A size_t is
   written as its low half, which comes first on every machine that CUDA runs on. */
enum { CUDA_12, CUDA_13 };
static const size_t PROPERTIES_BYTES[] = {[CUDA_12] = 1032, [CUDA_13] = 1008};
static const size_t UUID_OFFSET = 256, CAPACITY_OFFSET = 288;
static const struct { int attribute; size_t offset[2]; } FIELDS[] = {
    {8, {296, 296}},  {12, {304, 304}}, {10, {308, 308}},  {11, {312, 312}},  {1, {320, 320}},   {2, {324, 324}},
    {3, {328, 328}},  {4, {332, 332}},  {5, {336, 336}},   {6, {340, 340}},   {7, {344, 344}},   {13, {348, 0}},
    {9, {352, 352}},  {75, {360, 360}}, {76, {364, 364}},  {16, {388, 384}},  {19, {400, 392}},  {31, {576, 560}},
    {33, {584, 568}}, {41, {604, 588}}, {36, {608, 0}},    {37, {612, 592}},  {38, {616, 596}},  {39, {624, 604}},
    {78, {628, 608}}, {81, {640, 624}}, {82, {648, 632}},  {83, {652, 636}},  {89, {676, 656}},  {95, {688, 668}},
    {97, {696, 672}}, {106, {712, 688}}, {111, {720, 696}}, {120, {772, 748}},
};

int cuDeviceGetUuid(char uuid[16], int device) {
    memset(uuid, 0, 16);
    uuid[14] = device >> 8;
    uuid[15] = device;
    return SUCCESS;
}

static int write_properties(char *properties, int device, int layout) {
    if (!is_device(device)) return fail(INVALID_DEVICE);
    memset(properties, 0, PROPERTIES_BYTES[layout]);
    strcpy(properties, card.name);
    cuDeviceGetUuid(properties + UUID_OFFSET, device);
    memcpy(properties + CAPACITY_OFFSET, &card.capacity, sizeof card.capacity);
    for (size_t i = 0; i < COUNT_OF(FIELDS); i++) {
        int value = attribute_of(FIELDS[i].attribute, device);
        if (FIELDS[i].offset[layout]) memcpy(properties + FIELDS[i].offset[layout], &value, sizeof value);
    }
    return SUCCESS;
}

/* CUDA 12's headers add the suffix, and CUDA 13's do not. */
int cudaGetDeviceProperties_v2(char *properties, int device) { return write_properties(properties, device, CUDA_12); }
int cudaGetDeviceProperties(char *properties, int device) { return write_properties(properties, device, CUDA_13); }

int cudaSetDevice(int device) {
    if (!is_device(device)) return fail(INVALID_DEVICE);
    current_device = device;
    return SUCCESS;
}

int cudaGetDevice(int *device) { return answer(device, current_device); }
int cudaGetDeviceCount(int *count) { return answer(count, visible_devices()); }
int cudaDriverGetVersion(int *version) { return answer(version, DRIVER_VERSION); }
int cudaDeviceGetAttribute(int *value, int attribute, int device) { return answer(value, attribute_of(attribute, device)); }
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { return answer(can, device != peer); }

int cudaDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, length, "0000:%02x:00.0", attribute_of(33, device));
    return SUCCESS;
}

int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int *device, int ordinal) { return is_device(ordinal) ? answer(device, ordinal) : INVALID_DEVICE; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, device); }
int cuDeviceGetUuid_v2(char uuid[16], int device) { return cuDeviceGetUuid(uuid, device); }

int cuDeviceGetName(char *name, int length, int device) {
    snprintf(name, length, "%s", card.name);
    return SUCCESS;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = card.capacity;
    return SUCCESS;
}

/* Each device has one context, which is always there. */
static char contexts[MOST_DEVICES];

int cuDevicePrimaryCtxRetain(char **context, int device) {
    *context = &contexts[device];
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) {
    *flags = 0;
    return answer(active, true);
}

int cuCtxGetCurrent(char **context) { return cuDevicePrimaryCtxRetain(context, current_device); }
int cuCtxSetCurrent(char *context) { return context ? cudaSetDevice(context - contexts) : SUCCESS; }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuCtxGetDevice_v2(int *device, char *context) { return answer(device, context ? context - contexts : current_device); }
