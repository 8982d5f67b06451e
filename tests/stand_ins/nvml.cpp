// A stand-in for libnvidia-ml.so with two devices. Its types and signatures are those of NVIDIA's real header.

#include <nvml.h>

#include <cstdio>
#include <cstring>

#include "script.h"

static long number(nvmlDevice_t device) { return reinterpret_cast<long>(device) - 1; }
static bool is_hot(nvmlDevice_t device) { return state("hot" + std::to_string(number(device))); }

nvmlReturn_t nvmlInit_v2() { return printf("a banner without a line end"), fflush(stdout), NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) { return *count = 2, NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) { return *device = reinterpret_cast<nvmlDevice_t>(index + 1l), NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t, char* name, unsigned size) { return misbehave(), strncpy(name, "Stand-in <b>\x1b", size), NVML_SUCCESS; }
nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned size) { return strncpy(version, "1.2.3", size), NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t, nvmlUtilization_t* use) { return use->gpu = 97, use->memory = 1, NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t, unsigned* power) { return *power = 350500, NVML_SUCCESS; }
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t*) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t, unsigned long long types, nvmlEventSet_t) {
  return types == nvmlEventTypeXidCriticalError ? NVML_SUCCESS : (abort(), NVML_ERROR_UNKNOWN);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  return *pci = {}, pci->bus = 0x1a + number(device), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t, nvmlMemory_t* memory) {
  return memory->total = 64ul << 30, memory->used = 3ul << 30, memory->free = 1, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned* heat) {
  return *heat = is_hot(device) ? 91 : 60, sensor == NVML_TEMPERATURE_GPU ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned* clock) {
  return *clock = type == NVML_CLOCK_MEM ? 1600 : type != NVML_CLOCK_SM ? 1 : is_hot(device) ? 900 : 1800, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter, unsigned long long* count) {
  return *count = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && counter == NVML_VOLATILE_ECC ? 2 : 99, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long* reasons) {
  return *reasons = is_hot(device) ? nvmlClocksEventReasonSwThermalSlowdown : nvmlClocksEventReasonGpuIdle, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count, nvmlProcessInfo_t* users) {
  users[0] = users[1] = {};
  users[1].pid = state("user" + std::to_string(number(device))), users[1].usedGpuMemory = 2ul << 30;
  return *count = 2, NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t, nvmlEventData_t* event, unsigned) {
  *event = {};
  nvmlDeviceGetHandleByIndex_v2(1, &event->device);
  return (event->eventData = take_state("alarm")) ? NVML_SUCCESS : NVML_ERROR_TIMEOUT;
}
