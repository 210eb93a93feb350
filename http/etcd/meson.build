etcd_sources = files('api.c', 'head_record.c', 'main.c', 'member.c')
