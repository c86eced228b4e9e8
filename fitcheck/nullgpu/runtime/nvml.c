/* NVML, which programs open by its own name, and so is a library of its own. A device's handle is its index plus one. */
#include "null.h"

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3 };

static int write_text(char *out, unsigned length, const char *text) {
    snprintf(out, length, "%s", text);
    return SUCCESS;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInit(void) { return SUCCESS; }
int nvmlInitWithFlags(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int status) { return "the null GPU cannot tell"; }
int nvmlSystemGetCudaDriverVersion(int *version) { return answer(version, DRIVER_VERSION); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return answer(version, DRIVER_VERSION); }
int nvmlSystemGetDriverVersion(char *out, unsigned length) { return write_text(out, length, "999.0"); }
int nvmlDeviceGetCount_v2(int *count) { return answer(count, card.count); }

int nvmlDeviceGetHandleByIndex_v2(int index, intptr_t *device) {
    *device = index + 1;
    return index >= 0 && index < MOST_DEVICES ? SUCCESS : NVML_INVALID_ARGUMENT; /* CUDA_VISIBLE_DEVICES may name any. */
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, intptr_t *device) {
    unsigned bus;
    return sscanf(address, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus - 1, device) : NVML_INVALID_ARGUMENT;
}

int nvmlDeviceGetIndex(intptr_t device, int *index) { return answer(index, device - 1); }
int nvmlDeviceGetName(intptr_t device, char *out, unsigned length) { return write_text(out, length, card.name); }

int nvmlDeviceGetUUID(intptr_t device, char *out, unsigned length) {
    snprintf(out, length, "GPU-00000000-0000-0000-0000-%012x", (int)device - 1);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t device, int *major, int *minor) {
    *major = card.major;
    return answer(minor, card.minor);
}

struct memory { uint64_t total, free, used; };                                  /* nvmlMemory_t */
struct memory_v2 { unsigned version; uint64_t total, reserved, free, used; };   /* nvmlMemory_v2_t */

int nvmlDeviceGetMemoryInfo(intptr_t device, struct memory *out) {
    size_t free = free_bytes(device - 1);
    *out = (struct memory){card.capacity, free, card.capacity - free};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(intptr_t device, struct memory_v2 *out) {
    size_t free = free_bytes(device - 1);
    *out = (struct memory_v2){out->version, card.capacity, 0, free, card.capacity - free};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(intptr_t device, int *count) { return answer(count, 0); }
int nvmlDeviceGetComputeRunningProcesses_v2(intptr_t device, int *count) { return answer(count, 0); }
int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t device, int *count) { return answer(count, 0); }

/* The card is idle, and has no links that NVML knows of. */
int nvmlDeviceGetUtilizationRates(intptr_t device, int rates[2]) {
    rates[0] = rates[1] = 0;
    return SUCCESS;
}

int nvmlDeviceGetMaxClockInfo(intptr_t device, int clock, int *mhz) { return answer(mhz, attribute_of(13, 0) / 1000); }
int nvmlDeviceGetClockInfo(intptr_t device, int clock, int *mhz) { return nvmlDeviceGetMaxClockInfo(device, clock, mhz); }
int nvmlDeviceGetTemperature(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetPowerUsage(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetP2PStatus(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkState(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }

/* After its version, an nvmlGpuFabricInfoV_t of zeros says that the card is in no fabric. */
struct fabric { unsigned version, fields[8]; };

int nvmlDeviceGetGpuFabricInfoV(intptr_t device, struct fabric *info) {
    memset(info->fields, 0, sizeof info->fields);
    return SUCCESS;
}
