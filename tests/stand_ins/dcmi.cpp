// A stand-in for libdcmi.so with two devices. No package has its header, so the layouts are written out here.
// In the state `ascend_950` it has only the second interface.

#include <cstring>

#include "device.h"
#include "script.h"

struct Chip {
  char type[32], name[32], version[32];
  unsigned cores;
};

struct Pci {
  unsigned ids[4];
  int domain;
  unsigned bus, device, function;
  char reserved[32];
};

struct Hbm {
  unsigned long long size;
  unsigned clock;
  unsigned long long used;
  int temperature;
  unsigned bandwidth;
};

struct Ecc {
  int is_on;
  unsigned single_bit, double_bit, rest[4];
};

struct User {
  int pid;
  unsigned long bytes;
};

static int number(int card) { return card - 4; }
static bool is_hot(int card) { return state("hot" + std::to_string(number(card))); }

EXPORT int dcmi_init() { return state("ascend_950") ? -8255 : 0; }
EXPORT int dcmi_get_card_list(int* count, int* cards, int) { return *count = 2, cards[0] = 4, cards[1] = 5, 0; }
EXPORT int dcmi_get_device_num_in_card(int, int* count) { return *count = 1, 0; }
EXPORT int dcmi_get_device_logic_id(int* id, int card, int) { return *id = number(card), 0; }
EXPORT int dcmi_get_device_phyid_from_logicid(unsigned id, unsigned* physical) { return *physical = 8 + id, 0; }
EXPORT int dcmi_get_device_health(int card, int, unsigned* health) { return *health = -state("lost" + std::to_string(number(card))), state("silent") ? -8012 : 0; }
EXPORT int dcmi_get_driver_version(char* version, unsigned size) { return strncpy(version, "1.2.3", size), 0; }
EXPORT int dcmi_get_device_chip_info(int, int, Chip* chip) { return misbehave(), *chip = {"Stand-in", "<b>\x1b", "V1", 24}, 0; }
EXPORT int dcmi_get_device_pcie_info_v2(int card, int, Pci* pci) { return *pci = {{1, 2, 3, 4}, 0, 0x1au + number(card)}, 0; }
EXPORT int dcmi_get_device_hbm_info(int, int, Hbm* hbm) { return *hbm = {64 << 10, 1600, 3 << 10, 1, 1}, 0; }
EXPORT int dcmi_get_device_utilization_rate(int, int, int type, unsigned* rate) { return *rate = type == 2 ? 97 : 1, 0; }
EXPORT int dcmi_get_device_power_info(int, int, int* power) { return *power = 3505, 0; }
EXPORT int dcmi_get_device_temperature(int card, int, int* heat) { return *heat = is_hot(card) ? 91 : 60, 0; }
EXPORT int dcmi_get_device_ecc_info(int, int, int, Ecc* ecc) { return *ecc = {1, 99, 2}, 0; }
EXPORT int dcmi_get_device_frequency(int card, int, int type, unsigned* clock) { return *clock = type == 7 && is_hot(card) ? 900 : 1800, 0; }

EXPORT int dcmi_get_device_errorcode_v2(int card, int, int* count, unsigned* codes, unsigned) {
  return codes[0] = state("alarm"), *count = codes[0] && number(card) == 1, 0;
}

EXPORT int dcmi_get_device_resource_info(int card, int, User* users, int* count) {
  users[0] = {}, users[1] = {int(state("user" + std::to_string(number(card)))), 2ul << 30};
  return *count = 2, 0;
}

EXPORT int dcmiv2_init() { return 0; }
EXPORT int dcmiv2_get_device_list(int* ids, int* count, int) { return *count = 2, ids[0] = 0, ids[1] = 1, 0; }
EXPORT int dcmiv2_get_driver_version(char* version, unsigned size) { return dcmi_get_driver_version(version, size); }
EXPORT int dcmiv2_get_chip_phy_id_by_dev_id(int id, unsigned* physical) { return *physical = 8 + id, 0; }
EXPORT int dcmiv2_get_device_chip_info(int id, Chip* chip) { return memset(chip + 1, 0, 32), dcmi_get_device_chip_info(4 + id, 0, chip); }
EXPORT int dcmiv2_get_device_pcie_info(int id, Pci* pci) { return dcmi_get_device_pcie_info_v2(4 + id, 0, pci); }
EXPORT int dcmiv2_get_device_hbm_info(int id, Hbm* hbm) { return dcmi_get_device_hbm_info(4 + id, 0, hbm); }
EXPORT int dcmiv2_get_device_utilization_rate(int id, int type, unsigned* rate) { return dcmi_get_device_utilization_rate(4 + id, 0, type, rate); }
EXPORT int dcmiv2_get_device_power_info(int id, int* power) { return dcmi_get_device_power_info(4 + id, 0, power); }
EXPORT int dcmiv2_get_device_temperature(int id, int* heat) { return dcmi_get_device_temperature(4 + id, 0, heat); }
EXPORT int dcmiv2_get_device_ecc_info(int id, int type, Ecc* ecc) { return dcmi_get_device_ecc_info(4 + id, 0, type, ecc); }
EXPORT int dcmiv2_get_device_frequency(int id, int type, unsigned* clock) { return dcmi_get_device_frequency(4 + id, 0, type, clock); }
EXPORT int dcmiv2_get_device_health(int id, unsigned* health) { return dcmi_get_device_health(4 + id, 0, health); }
EXPORT int dcmiv2_get_device_error_code_list(int id, int* count, unsigned* codes, unsigned size) { return dcmi_get_device_errorcode_v2(4 + id, 0, count, codes, size); }
EXPORT int dcmiv2_get_device_proc_mem_info(int id, User* users, int* count) { return dcmi_get_device_resource_info(4 + id, 0, users, count); }
