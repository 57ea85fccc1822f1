// Built as a static library, with an NVTX domain and a registered name of its own.
#include <nvtx3/nvToolsExt.h>

void in_library_range(void (*work)()) {
  nvtxDomainHandle_t domain = nvtxDomainCreateA("library");
  nvtxEventAttributes_t range = {};
  range.version = NVTX_VERSION;
  range.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  range.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  range.message.registered = nvtxDomainRegisterStringA(domain, "registered");
  nvtxDomainRangePushEx(domain, &range);
  work();
  nvtxDomainRangePop(domain);
}
