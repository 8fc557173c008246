// What each build (CPU, CUDA, the tests' emulator) supplies to the device-neutral bindings.
#pragma once

#include <map>
#include <string>

#include "common/context.h"

struct AtenTensorOpaque;

namespace fastdet::device {

const char* dispatch_key();
std::map<std::string, std::string> build_info();

void begin_call(Context& context, int device_index);
void end_call();

// Is shown each uninitialised tensor that an op allocates, and returns the tensor to use. Ownership passes both ways.
AtenTensorOpaque* prepare(AtenTensorOpaque* tensor);

}  // namespace fastdet::device
