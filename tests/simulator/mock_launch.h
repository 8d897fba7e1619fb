// What either mock driver hands to its callback. gpu.py mirrors the layout.
#pragma once

#include <cstddef>

struct Launch {
  const char* name;
  const void* parameters;
  size_t bytes;
  void* stream;
  unsigned grid[3], threads, shared_bytes, cluster, pdl;
  int device;
};
