// Thread block clusters, on the host.
#pragma once

#include "cuda_runtime.h"

namespace cooperative_groups {

struct this_cluster {
  void sync() const { shim_cluster->barrier.arrive_and_wait(); }

  template <class T>
  T* map_shared_rank(T* own, int rank) const {
    const auto offset = reinterpret_cast<char*>(own) - reinterpret_cast<char*>(shim_block->memory.data());
    return reinterpret_cast<T*>(reinterpret_cast<char*>(shim_cluster->blocks.at(rank).memory.data()) + offset);
  }
};

}  // namespace cooperative_groups
