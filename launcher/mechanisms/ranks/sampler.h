/* Reads from the kernel what decisions/job/activity.h judges. It asks no file server. */
#pragma once

#include "launcher/decisions/job/activity.h"
#include "launcher/mechanisms/output/relay.h"

/* Fills a zeroed sample with all descendants of this process, but for the companions and theirs. */
void sample_node(const struct relay *relay, struct node_sample *ret);
